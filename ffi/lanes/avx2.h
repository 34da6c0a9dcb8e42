// The vocabulary of lanes.h for x86 with AVX2, FMA and F16C: a run is one register.
#pragma once

#include <immintrin.h>

#define JAXGGML_TARGET avx2
#define JAXGGML_REGISTER_BYTES 32

#include "lanes/host.h"

namespace jaxggml::inline JAXGGML_TARGET {

struct Lanes {
  __m256i bytes;
};

JAXGGML_FN Lanes operator|(Lanes a, Lanes b) { return {a.bytes | b.bytes}; }

JAXGGML_FN Lanes field(Lanes lanes, int from, int width, int to = 0) {
  const __m256i moved = from >= to ? _mm256_srli_epi16(lanes.bytes, from - to)
                                   : _mm256_slli_epi16(lanes.bytes, to - from);
  return {moved & _mm256_set1_epi8(((1 << width) - 1) << to)};
}

JAXGGML_FN Lanes from_words(auto word) {
  return {
      _mm256_setr_epi32(word(0), word(1), word(2), word(3), word(4), word(5), word(6), word(7))};
}

// All ones in lane i if bit i of `word` is set.
JAXGGML_FN __m256i lane_mask(uint32_t word) {
  constexpr int64_t kEvery = 0x0101010101010101;
  const __m256i byte_of_lane = _mm256_setr_epi64x(0, kEvery, 2 * kEvery, 3 * kEvery);
  const __m256i bit_of_lane = _mm256_set1_epi64x(0x8040201008040201);
  const __m256i bytes = _mm256_shuffle_epi8(_mm256_set1_epi32(word), byte_of_lane);
  return _mm256_cmpeq_epi8(bytes & bit_of_lane, bit_of_lane);
}

JAXGGML_FN Lanes spread_bits(uint32_t word, int to) {
  return {lane_mask(word) & _mm256_set1_epi8(1 << to)};
}

JAXGGML_FN Lanes negate_where(Lanes lanes, auto signs) {
  const auto byte = [&](int i) { return (signs(i) & 0xFF) << 8 * i; };
  const __m256i mask = lane_mask(byte(0) | byte(1) | byte(2) | byte(3));
  return {_mm256_sub_epi8(lanes.bytes ^ mask, mask)};
}

JAXGGML_FN Lanes trits(Lanes lanes, auto digit) {
  // With a byte in the upper half of 16 bits, a product wraps as the byte's would.
  const __m256i powers =
      from_words([&](int i) { return power_of_three(digit(i)) * 0x10001; }).bytes;
  const auto front_digit = [&](__m256i upper) {
    return _mm256_mulhi_epu16(_mm256_mullo_epi16(upper, powers), _mm256_set1_epi16(3));
  };
  const __m256i even = front_digit(_mm256_slli_epi16(lanes.bytes, 8));
  const __m256i odd = front_digit(lanes.bytes & _mm256_set1_epi16(-256));
  return {even | _mm256_slli_epi16(odd, 8)};
}

JAXGGML_FN Lanes swap_middle_quarters(Lanes lanes) {
  return {_mm256_permute4x64_epi64(lanes.bytes, 0b11'01'10'00)};
}

struct Block : BlockScalars {
  JAXGGML_FN float f16(int at) const { return _cvtsh_ss(u16(at)); }
  JAXGGML_FN Lanes bytes(int at) const { return {load<__m256i>(data + at)}; }

  JAXGGML_FN Lanes nibbles(int at) const {
    const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(data + at));
    return field({_mm256_srlv_epi64(twice, _mm256_setr_epi64x(0, 0, 4, 4))}, 0, 4);
  }

  JAXGGML_FN Lanes lookup_nibbles(int at, Table16 table) const {
    const Lanes values = from_words([&](int i) { return table.words[i % 4]; });
    return {_mm256_shuffle_epi8(values.bytes, nibbles(at).bytes)};
  }

  JAXGGML_FN Lanes bit_pairs(int at) const {
    __m256i words = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(data + at)));
    words |= _mm256_slli_epi32(words, 12);
    return field({words | _mm256_slli_epi32(words, 6)}, 0, 2);
  }

  JAXGGML_FN Lanes grid4(auto index) const {
    return from_words([&](int i) { return grid[index(i)]; });
  }

  JAXGGML_FN Lanes grid8(auto index) const {
    const auto entry = [&](int i) { return load<int64_t>(grid + 2 * index(i)); };
    return {_mm256_setr_epi64x(entry(0), entry(1), entry(2), entry(3))};
  }
};

// The rest serves the CPU schedules.

JAXGGML_FN Floats by_halves(float a, float b) { return Floats{a, a, a, a, b, b, b, b}; }

// Writes the sum of each register's lanes.
JAXGGML_FN void store_totals(float* to, const Floats (&x)[4]) {
  const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
  _mm_storeu_ps(to, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

// Partial sums of codes · x, whose first half covers lanes 0 to 15.
template <bool kSigned>
JAXGGML_FN Ints partial_dots(Lanes codes, const int8_t* x) {
  // The instruction wants one unsigned operand, so signs move over to x, which is never −128.
  const __m256i values = load<__m256i>(x);
  const __m256i pairs = kSigned ? _mm256_maddubs_epi16(_mm256_abs_epi8(codes.bytes),
                                                       _mm256_sign_epi8(values, codes.bytes))
                                : _mm256_maddubs_epi16(codes.bytes, values);
  return reinterpret_cast<Ints>(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
}

}  // namespace jaxggml::inline JAXGGML_TARGET
