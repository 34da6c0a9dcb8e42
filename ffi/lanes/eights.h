// Vectors of eight numbers, one for each of eight groups, in as many CPU registers as that takes.
//
// `widen_bytes` takes int8, `widen_shorts` uint16, and `widen_halves` half precision.
#pragma once

#include "lanes/lanes.h"

namespace jaxggml::inline JAXGGML_TARGET {

typedef float EightFloats __attribute__((vector_size(32)));
typedef int32_t EightInts __attribute__((vector_size(32)));
typedef uint16_t EightShorts __attribute__((vector_size(16)));

template <class Eight>
JAXGGML_FN Eight eight(auto element) {
  return Eight{element(0), element(1), element(2), element(3),
               element(4), element(5), element(6), element(7)};
}

#if defined(JAXGGML_AVX2)
JAXGGML_FN EightInts widen_bytes(uint64_t bytes) {
  return bits_as<EightInts>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes)));
}

JAXGGML_FN EightInts widen_shorts(EightShorts shorts) {
  return bits_as<EightInts>(_mm256_cvtepu16_epi32(bits_as<__m128i>(shorts)));
}

JAXGGML_FN EightFloats widen_halves(EightShorts halves) {
  return _mm256_cvtph_ps(bits_as<__m128i>(halves));
}

JAXGGML_FN EightInts every_other(EightInts front, EightInts back, int first) {
  const __m256 a = __m256(front), b = __m256(back);
  const __m256 mixed = first ? _mm256_shuffle_ps(a, b, 0xDD) : _mm256_shuffle_ps(a, b, 0x88);
  return EightInts(_mm256_permute4x64_epi64(__m256i(mixed), 0b11'01'10'00));
}

JAXGGML_FN float total_of_eight(EightFloats x) {
  const __m128 four = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  const __m128 two = four + _mm_movehl_ps(four, four);
  return two[0] + two[1];
}
#elif defined(JAXGGML_NEON)
JAXGGML_FN EightInts widen_bytes(uint64_t bytes) {
  const int16x8_t shorts = vmovl_s8(vcreate_s8(bytes));
  const int32x4_t low = vmovl_s16(vget_low_s16(shorts)), high = vmovl_high_s16(shorts);
  return eight<EightInts>([&](int i) { return i < 4 ? low[i] : high[i - 4]; });
}

JAXGGML_FN EightFloats widen_halves(EightShorts bits) {
  const float16x8_t halves = vreinterpretq_f16_u16(bits);
  const float32x4_t low = vcvt_f32_f16(vget_low_f16(halves)), high = vcvt_high_f32_f16(halves);
  return eight<EightFloats>([&](int i) { return i < 4 ? low[i] : high[i - 4]; });
}
#else
JAXGGML_FN EightInts widen_bytes(uint64_t bytes) {
  return eight<EightInts>([&](int i) { return static_cast<int8_t>(bytes >> 8 * i); });
}

JAXGGML_FN EightFloats widen_halves(EightShorts halves) {
  EightFloats floats;
  for (int i = 0; i < 8; ++i) floats[i] = half_to_float(halves[i]);
  return floats;
}
#endif

#ifndef JAXGGML_AVX2
JAXGGML_FN EightInts every_other(EightInts front, EightInts back, int first) {
  return eight<EightInts>(
      [&](int i) { return i < 4 ? front[2 * i + first] : back[2 * i - 8 + first]; });
}

JAXGGML_FN EightInts widen_shorts(EightShorts shorts) {
  return __builtin_convertvector(shorts, EightInts);
}
#endif

}  // namespace jaxggml::inline JAXGGML_TARGET
