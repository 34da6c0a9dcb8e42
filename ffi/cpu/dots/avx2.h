// dots.h for AVX2, which multiplies unsigned bytes by signed ones into 16-bit sums of pairs.
#pragma once

#include "lanes/eights.h"

namespace jaxggml::inline JAXGGML_TARGET {

using Dots = Ints;
using Sums = Floats;

inline constexpr int kDotLanes = 8, kRunsAtOnce = 1, kSignedBias = 0;
inline constexpr int kTileRegisters = 2, kTileTokens = 4;

// Keeps the compiler from putting off a chain of additions, and spilling all their terms.
JAXGGML_FN Dots pinned(Dots dots) {
  asm volatile("" : "+x"(dots));
  return dots;
}

// A code's sign moves over to its activation, which is never −128.
template <bool kSigned>
JAXGGML_FN __m256i pair_sums(__m256i codes, __m256i x) {
  return kSigned ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes), _mm256_sign_epi8(x, codes))
                 : _mm256_maddubs_epi16(codes, x);
}

JAXGGML_FN Dots widen_pairs(__m256i pairs) {
  return Dots(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

JAXGGML_FN Dots settle(Dots settled, Dots dots) {
  return pinned(settled + widen_pairs(__m256i(dots)));
}

constexpr int steps_to_settle(int largest) { return INT16_MAX / (2 * 127 * largest); }

template <bool kSigned>
JAXGGML_FN Dots partial_dots(const Lanes (&runs)[1], const int8_t* x) {
  return widen_pairs(pair_sums<kSigned>(runs[0].bytes, load<__m256i>(x)));
}

template <int kCount>
JAXGGML_FN Sums spread(EightFloats terms, int first) {
  const Dots lanes = {0, 1, 2, 3, 4, 5, 6, 7};
  return _mm256_permutevar8x32_ps(terms, __m256i(first + lanes * kCount / kDotLanes));
}

JAXGGML_FN float lane_total(Sums sums, EightFloats more) { return total_of_eight(sums + more); }

template <bool kSigned>
JAXGGML_FN Lanes for_dots(Lanes codes) {
  return codes;
}

template <bool kSigned>
JAXGGML_FN Dots add_dots(Dots dots, Dots codes, int32_t x) {
  const __m256i pairs = pair_sums<kSigned>(__m256i(codes), _mm256_set1_epi32(x));
  return pinned(Dots(_mm256_add_epi16(__m256i(dots), pairs)));
}

}  // namespace jaxggml::inline JAXGGML_TARGET
