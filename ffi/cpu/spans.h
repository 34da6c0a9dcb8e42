// What the kernels for rounded activations share. Part of kernels.cc.
#pragma once

#include "cpu/kernels.h"
#include "formats/span.h"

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

}  // namespace jaxggml::cpu::inline JAXGGML_TARGET
