// Decodes spans of 256 weights for dot_kernel.h and panel_kernel.h. Part of kernels.cc.
#pragma once

#include "cpu/kernels.h"
#include "formats/format.h"

#if defined(JAXGGML_AVX2) || defined(JAXGGML_NEON)
#define JAXGGML_UNROLL_RUNS JAXGGML_UNROLL
#else
#define JAXGGML_UNROLL_RUNS _Pragma("GCC unroll 1")  // Its loops are long enough as they are.
#endif

namespace jaxggml::cpu::inline JAXGGML_TARGET {

inline constexpr int kSpanRuns = kSpanValues / kRunValues;

template <Blocked F>
inline constexpr int kSpanBytes = kSpanValues / F::kValues * F::kBytes;

template <int kGroup>
JAXGGML_FN const float* scales_of(const RoundedSpan& x) {
  return kGroup == 16 ? x.scales_by_16 : x.scales_by_32;
}

template <int kGroup>
JAXGGML_FN const float* sums_of(const RoundedSpan& x) {
  return kGroup == 16 ? x.sums_by_16 : x.sums_by_32;
}

// Run `index` of the blocks from `blocks`.
template <Blocked F>
JAXGGML_FN Run run_at(const uint8_t* blocks, unsigned index) {
  return F::decode(Block{{blocks + index / F::kRuns * F::kBytes, F::grid()}}, index % F::kRuns);
}

// Of the first `runs` runs of `blocks`; the rest are zero.
template <Blocked F>
JAXGGML_FN SpanScales scales_of_runs(const uint8_t* blocks, int runs) {
  constexpr int kGroups = kRunValues / F::kGroup;
  float scales[16] = {}, mins[16] = {};
  JAXGGML_UNROLL
  for (int i = 0; i < 8; ++i) {
    if (i >= runs) break;
    const Run run = run_at<F>(blocks, i);
    for (int j = 0; j < kGroups; ++j) {
      scales[i * kGroups + j] = run.scale[j];
      mins[i * kGroups + j] = run.min[j];
    }
  }
  const auto from = [](const float* x) { return eight<EightFloats>([&](int i) { return x[i]; }); };
  return {{from(scales), from(scales + 8)}, {from(mins), from(mins + 8)}};
}

// This function and the next use the format's span decoder if it has one, or else its `decode`.
template <Blocked F>
JAXGGML_FN SpanScales scales_of_span(const uint8_t* blocks) {
  if constexpr (requires { &F::span_scales; }) {
    return F::span_scales(Block{{blocks, F::grid()}});
  } else {
    return scales_of_runs<F>(blocks, 8);
  }
}

template <Blocked F>
struct DecodedRuns {
  const uint8_t* blocks;

  JAXGGML_FN Lanes operator()(int run) const { return run_at<F>(blocks, run).codes; }
};

template <Blocked F>
JAXGGML_FN auto codes_of_span(const uint8_t* blocks) {
  if constexpr (requires { &F::span_codes; }) {
    return F::span_codes(Block{{blocks, F::grid()}});
  } else {
    return DecodedRuns<F>{blocks};
  }
}

}  // namespace jaxggml::cpu::inline JAXGGML_TARGET
