// A thread's part of rope_store for a cache of plain floats: eight neighbouring columns of a head.
#pragma once

#include "core/rope_store.h"
#include "cuda/rope/turn.cuh"

namespace jaxggml::cuda {

class TurnedEight {
 public:
  struct Loaded {
    Eight x, partners;

    // Its part of a norm's sum.
    JAXGGML_FN float squares() const {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i) sum = fmaf(x[i], x[i], sum);
      return sum;
    }
  };

  TurnedEight() = default;

  // It loads the angles and the gains, so a kernel can make it before the heads are there.
  JAXGGML_FN TurnedEight(const Heads& heads, uint32_t token, uint32_t column)
      : turn_(heads.rotation, token, column) {
    if (heads.norm.gain.data)
      turn_.take_gains(static_cast<const float*>(heads.norm.gain.data), column);
  }

  JAXGGML_FN Loaded load(InputFloats from, uint64_t at) const {
    return {load_floats<8>(from, at), load_floats<8>(from, at + turn_.distance())};
  }

  // `factor` is the norm's.
  JAXGGML_FN Eight apply(const Loaded& loaded, float factor) const {
    Eight turned = turn_.apply(loaded.x, loaded.partners);
#pragma unroll
    for (float& value : turned.values) value *= factor;
    return turned;
  }

 private:
  Turn<8> turn_;
};

}  // namespace jaxggml::cuda
