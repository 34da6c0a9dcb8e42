// Rounds activations to 8 bits. Part of kernels.cc.
#pragma once

#include "cpu/spans.h"

namespace jaxggml::cpu::inline JAXGGML_TARGET {

JAXGGML_FN void round_run(const float* __restrict x, RoundedSpan& span, int run) {
  // Compared as integers, a NaN is the largest magnitude, so it reaches the result.
  int32_t peak = kSmallestPeakBits;
  _Pragma("GCC unroll 1")  // Unrolled, these loops would not vectorize.
      for (int i = 0; i < kRunValues; ++i) {
    const int32_t magnitude = bits_as<int32_t>(x[i]) & 0x7FFFFFFF;
    peak = magnitude > peak ? magnitude : peak;
  }
  const float inverse = 127 / bits_as<float>(peak), scale = bits_as<float>(peak) / 127;
  int32_t codes[kRunValues], sums[2] = {};
  for (int i = 0; i < kRunValues; ++i) {
    codes[i] = static_cast<int8_t>(bits_as<uint32_t>(x[i] * inverse + kRoundingBias));
    span.codes[run * kRunValues + i] = codes[i];
  }
  for (int half = 0; half < 2; ++half) {
    _Pragma("GCC unroll 1") for (int i = 0; i < 16; ++i) sums[half] += codes[16 * half + i];
    span.scales_by_16[2 * run + half] = scale;
    span.sums_by_16[2 * run + half] = scale * sums[half];
  }
  span.scales_by_32[run] = scale;
  span.sums_by_32[run] = scale * (sums[0] + sums[1]);
}

inline void round_to_spans(const float* x, int64_t columns, RoundedSpan* spans) {
  if (columns % kSpanValues) spans[columns / kSpanValues] = {};
  for (int64_t run = 0; run < columns / kRunValues; ++run) {
    round_run(x + run * kRunValues, spans[run / kSpanRuns], run % kSpanRuns);
  }
}

}  // namespace jaxggml::cpu::inline JAXGGML_TARGET
