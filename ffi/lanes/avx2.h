// Implements lanes.h for x86 with AVX2, FMA and F16C. A run is one register.
// The AVX-512 path shares it, and has mask registers for single bits.
#pragma once

#include <immintrin.h>

#ifdef JAXGGML_AVX512
#define JAXGGML_TARGET avx512
#else
#define JAXGGML_TARGET avx2
#endif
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

#ifdef JAXGGML_AVX512
JAXGGML_FN Lanes spread_bits(uint32_t word, int to) {
  return {_mm256_maskz_mov_epi8(word, _mm256_set1_epi8(1 << to))};
}

JAXGGML_FN Lanes negate_lanes(Lanes lanes, uint32_t word) {
  return {_mm256_mask_sub_epi8(lanes.bytes, word, __m256i{}, lanes.bytes)};
}
#else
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

JAXGGML_FN Lanes negate_lanes(Lanes lanes, uint32_t word) {
  const __m256i mask = lane_mask(word);
  return {_mm256_sub_epi8(lanes.bytes ^ mask, mask)};
}
#endif

JAXGGML_FN Lanes negate_where(Lanes lanes, auto signs) {
  const auto byte = [&](int i) { return (signs(i) & 0xFF) << 8 * i; };
  return negate_lanes(lanes, byte(0) | byte(1) | byte(2) | byte(3));
}

JAXGGML_FN Lanes trits(Lanes lanes, auto digit) {
  __m256i powers = from_words([&](int i) { return power_of_three(digit(i)) * 0x10001; }).bytes;
#ifdef JAXGGML_AVX512
  // GCC would turn each product into several shifts. AVX2 lacks the registers to keep the powers.
  asm("" : "+v"(powers));
#endif
  // With a byte in the upper half of 16 bits, a product wraps as the byte's would.
  const auto front_digit = [&](__m256i upper, int to) {
    return _mm256_mulhi_epu16(_mm256_mullo_epi16(upper, powers), _mm256_set1_epi16(3 << to));
  };
  const __m256i upper_bytes = _mm256_set1_epi16(-256);
  const __m256i even = front_digit(_mm256_slli_epi16(lanes.bytes, 8), 0);
  return {even | (front_digit(lanes.bytes & upper_bytes, 8) & upper_bytes)};
}

JAXGGML_FN Lanes swap_middle_quarters(Lanes lanes) {
  return {_mm256_permute4x64_epi64(lanes.bytes, 0b11'01'10'00)};
}

// `into`, with `*entry` in the words that kLanes marks, or in pair kLane. A broadcast from memory
// is only a load, so this needs no shuffle unit.
template <int kLanes>
JAXGGML_FN __m256i with_word(__m256i into, const uint32_t* entry) {
#ifdef JAXGGML_AVX512
  // As an intrinsic, GCC would load and merge in two steps.
  asm("vpbroadcastd %1, %0%{%2%}" : "+v"(into) : "m"(*entry), "Yk"(__mmask8{kLanes}));
  return into;
#else
  return _mm256_blend_epi32(into, _mm256_set1_epi32(*entry), kLanes);
#endif
}

template <int kLane>
JAXGGML_FN __m256i with_pair(__m256i into, const uint32_t* entry) {
#ifdef JAXGGML_AVX512
  const auto& pair = *reinterpret_cast<const uint32_t (*)[2]>(entry);
  asm("vpbroadcastq %1, %0%{%2%}" : "+v"(into) : "m"(pair), "Yk"(__mmask8{1 << kLane}));
  return into;
#else
  return _mm256_blend_epi32(into, _mm256_set1_epi64x(load<int64_t>(entry)), 3 << 2 * kLane);
#endif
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
    const auto half = [&](int first) {
      __m256i words = _mm256_set1_epi32(grid[index(first)]);
      words = with_word<0x22>(words, grid + index(first + 1));
      words = with_word<0x44>(words, grid + index(first + 2));
      return with_word<0x88>(words, grid + index(first + 3));
    };
    return {_mm256_blend_epi32(half(0), half(4), 0xF0)};
  }

  JAXGGML_FN Lanes grid8(auto index) const {
    __m256i pairs = _mm256_set1_epi64x(load<int64_t>(grid + 2 * index(0)));
    pairs = with_pair<1>(pairs, grid + 2 * index(1));
    pairs = with_pair<2>(pairs, grid + 2 * index(2));
    return {with_pair<3>(pairs, grid + 2 * index(3))};
  }
};

// The rest is for the kernels in cpu/, not for formats.

// Writes word j of run i to `to[j * pitch + i]`.
JAXGGML_FN void transpose_words(const Lanes (&runs)[8], int32_t* to, int pitch) {
  JAXGGML_UNROLL
  for (int half = 0; half < 2; ++half) {
    const auto pair = [&](int i) {
      const auto* halves = reinterpret_cast<const __m128i*>(runs) + half;
      return _mm256_loadu2_m128i(halves + 2 * (i + 4), halves + 2 * i);
    };
    const auto put = [&](int j, __m256i words) { memcpy(to + (4 * half + j) * pitch, &words, 32); };
    const __m256i a = pair(0), b = pair(1), c = pair(2), d = pair(3);
    const __m256i ab_low = _mm256_unpacklo_epi32(a, b), ab_high = _mm256_unpackhi_epi32(a, b);
    const __m256i cd_low = _mm256_unpacklo_epi32(c, d), cd_high = _mm256_unpackhi_epi32(c, d);
    put(0, _mm256_unpacklo_epi64(ab_low, cd_low));
    put(1, _mm256_unpackhi_epi64(ab_low, cd_low));
    put(2, _mm256_unpacklo_epi64(ab_high, cd_high));
    put(3, _mm256_unpackhi_epi64(ab_high, cd_high));
  }
}

// Writes the sum of each register's lanes.
JAXGGML_FN void store_totals(float* to, const Floats (&x)[4]) {
  const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(x[0], x[1]), _mm256_hadd_ps(x[2], x[3]));
  _mm_storeu_ps(to, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

}  // namespace jaxggml::inline JAXGGML_TARGET
