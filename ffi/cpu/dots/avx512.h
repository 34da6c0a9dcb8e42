// dots.h for AVX-512 with VNNI, which multiplies unsigned bytes by signed ones.
#pragma once

#include "lanes/eights.h"

namespace jaxggml::inline JAXGGML_TARGET {

typedef int32_t Dots __attribute__((vector_size(64)));
typedef float Sums __attribute__((vector_size(64)));

inline constexpr int kDotLanes = 16, kRunsAtOnce = 2, kSignedBias = 128;
inline constexpr int kTileRegisters = 2, kTileTokens = 6;

template <bool kSigned>
JAXGGML_FN Dots partial_dots(const Lanes (&runs)[2], const int8_t* x) {
  __m512i codes = _mm512_inserti32x8(_mm512_castsi256_si512(runs[0].bytes), runs[1].bytes, 1);
  if (kSigned) codes ^= _mm512_set1_epi8(-128);
  return Dots(_mm512_dpbusd_epi32(__m512i{}, codes, load<__m512i>(x)));
}

template <int kCount>
JAXGGML_FN Sums spread(EightFloats terms, int first) {
  const Dots lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const __m512i sources = __m512i(first + lanes * kCount / kDotLanes);
  return _mm512_maskz_permutexvar_ps(0xFFFF, sources, _mm512_castps256_ps512(terms));
}

JAXGGML_FN float lane_total(Sums sums, EightFloats more) {
  const __m256 eight = _mm512_extractf32x8_ps(sums, 0) + _mm512_extractf32x8_ps(sums, 1) + more;
  return total_of_eight(eight);
}

template <bool kSigned>
JAXGGML_FN Lanes for_dots(Lanes codes) {
  return kSigned ? Lanes{codes.bytes ^ _mm256_set1_epi8(-128)} : codes;
}

template <bool kSigned>
JAXGGML_FN Dots add_dots(Dots dots, Dots codes, int32_t x) {
  return Dots(_mm512_dpbusd_epi32(__m512i(dots), __m512i(codes), _mm512_set1_epi32(x)));
}

JAXGGML_FN Dots settle(Dots settled, Dots dots) { return settled + dots; }
constexpr int steps_to_settle(int) { return 8; }

}  // namespace jaxggml::inline JAXGGML_TARGET
