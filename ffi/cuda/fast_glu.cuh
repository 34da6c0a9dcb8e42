// The usual gated units, g · σ(z) · u, with one approximate tanh in place of an exponential and a
// division. It is for epilogues that the tensor cores wait for, whose operands are rounded far
// more.
#pragma once

#include "core/glu.h"
#include "cuda/floats.cuh"

namespace jaxggml::cuda {

class FastGlu {
 public:
  JAXGGML_FN static bool suits(const Glu& glu) {
    return glu.kind == GluKind::kSwiglu || glu.kind == GluKind::kGeglu;
  }

  JAXGGML_FN explicit FastGlu(const Glu& glu)
      : linear_(glu.kind == GluKind::kGeglu ? 1.59576912f : 1),
        cubic_(glu.kind == GluKind::kGeglu ? 4 * 0.044715f * linear_ : 0) {}

  JAXGGML_FN float operator()(float gate, float up) const {
    const float half = 0.5f * gate;
    return up * fmaf(half, fast_tanh(half * fmaf(cubic_ * half, half, linear_)), half);
  }

 private:
  const float linear_, cubic_;
};

}  // namespace jaxggml::cuda
