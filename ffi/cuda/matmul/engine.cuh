// What the two kinds of tensor-core engine share.
//
// An engine holds a warp's sums: 16 rows by up to kTokens. Lane 4g + t has rows g and g + 8, its
// lower and upper row, and of every 8 tokens the pair from 2t: four sums, the lower row's first.
// How many tokens it multiplies is decided at run time, so one kernel serves every tile size.
#pragma once

#include <type_traits>

#include "cuda/matmul/pass.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {

// A thread's weights for one panel, which takes four instructions.
struct PanelWeights {
  uint32_t lower[8], upper[8];
  float lower_scale, upper_scale;  // For FP8 alone.

  struct Fragment {
    uint32_t words[4];
  };

  JAXGGML_FN Fragment operator[](int i) const {
    return {lower[2 * i], upper[2 * i], lower[2 * i + 1], upper[2 * i + 1]};
  }

  // FP8 tensor cores sum with about 14 bits, so each panel starts from zero and is added here.
  JAXGGML_FN void add_scaled(float& sum, float panel_sum, int i) const {
    sum = fmaf(panel_sum, i % 4 < 2 ? lower_scale : upper_scale, sum);
  }
};

// Calls `body` with `value` as a compile-time constant, since registers cannot be indexed.
template <int kFirst, int kLast>
JAXGGML_FN void with_constant(uint32_t value, auto body) {
  constexpr int kMiddle = (kFirst + kLast) / 2;
  if constexpr (kFirst == kLast) {
    body(std::integral_constant<int, kFirst>{});
  } else if (value > kMiddle) {
    with_constant<kMiddle + 1, kLast>(value, body);
  } else {
    with_constant<kFirst, kMiddle>(value, body);
  }
}

// Keeps the compiler from moving the register's reads and writes across this point.
JAXGGML_FN void pin(float& value) { asm volatile("" : "+f"(value)); }
JAXGGML_FN void pin(uint32_t& value) { asm volatile("" : "+r"(value)); }

template <class T, int kCount>
JAXGGML_FN void pin(T (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(values[i]);
}

}  // namespace jaxggml::cuda
