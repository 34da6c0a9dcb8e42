// Brings one token's activations into shared memory, eight to a thread at a time.
#pragma once

#include "core/numeric.h"

namespace jaxggml::cuda {

// Loads that are issued after the weights' wait microseconds behind them. So `start`, which comes
// first if it can, requests as many activations as registers can hold.
template <class Dot>
class Stager {
 public:
  // Takes `columns` values from `first` on. Only `aligned` rows, of whole eights, load as vectors.
  JAXGGML_FN Stager(InputFloats x, uint64_t first, uint32_t columns, bool aligned)
      : x_(x), first_(first), columns_(columns), aligned_(aligned) {}

  JAXGGML_FN void start() {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (i * 8 * blockDim.x >= columns_) break;
      request(queue_[i], 8 * (i * blockDim.x + threadIdx.x));
    }
  }

  JAXGGML_FN void finish(typename Dot::Staged* staged) {
    // Whole warps go round together, so that Dot::stage may shuffle.
    const uint32_t warp_column = __shfl_sync(~0u, 8 * threadIdx.x, 0);
#pragma unroll 1
    for (uint32_t base = 0; base + warp_column < columns_; base += 8 * blockDim.x) {
      const uint32_t column = base + 8 * threadIdx.x;
      float values[8];
      widen(queue_[0], column, values);
      Dot::stage(values, column, column < columns_, staged);
#pragma unroll
      for (int i = 1; i < kDepth; ++i) queue_[i - 1] = queue_[i];
      request(queue_[kDepth - 1], column + kDepth * 8 * blockDim.x);
    }
  }

 private:
  static constexpr int kDepth = 4;

  // Eight activations as they lie in memory; 16-bit ones fill only the first vector.
  struct Raw {
    uint4 vectors[2];
  };

  JAXGGML_FN void request(Raw& raw, uint32_t column) const {
    if (column >= columns_ || !aligned_) return;
    const bool wide = x_.type == FloatType::kF32;
    const uint4* from = static_cast<const uint4*>(x_.data) + ((first_ + column) / 8 << wide);
    raw.vectors[0] = from[0];
    if (wide) raw.vectors[1] = from[1];
  }

  JAXGGML_FN void widen(const Raw& raw, uint32_t column, float (&values)[8]) const {
    uint32_t words[8];
    memcpy(words, &raw, sizeof raw);
    const auto fill = [&](auto value) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = value(i);
    };
    if (!aligned_) {
      fill([&](int i) { return x_[first_ + min(column + i, columns_ - 1)]; });
    } else if (x_.type == FloatType::kF32) {
      fill([&](int i) { return bits_as<float>(words[i]); });
    } else if (x_.type == FloatType::kF16) {
      fill([&](int i) { return half_to_float(words[i / 2] >> i % 2 * 16); });
    } else {
      fill([&](int i) { return bfloat_to_float(words[i / 2] >> i % 2 * 16); });
    }
  }

  InputFloats x_;
  uint64_t first_;
  uint32_t columns_;
  bool aligned_;
  Raw queue_[kDepth] = {};
};

}  // namespace jaxggml::cuda
