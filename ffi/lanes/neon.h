// Implements lanes.h for 64-bit Arm. A run is two registers.
#pragma once

#include <arm_neon.h>

#define JAXGGML_TARGET neon
#define JAXGGML_REGISTER_BYTES 16

#include "lanes/host.h"

namespace jaxggml::inline JAXGGML_TARGET {

struct Lanes {
  uint8x16_t low, high;
};

JAXGGML_FN Lanes operator|(Lanes a, Lanes b) { return {a.low | b.low, a.high | b.high}; }

JAXGGML_FN Lanes field(Lanes lanes, int from, int width, int to = 0) {
  const auto half = [&](uint8x16_t bytes) {
    const uint8x16_t moved = from >= to ? bytes >> (from - to) : bytes << (to - from);
    return moved & vdupq_n_u8(((1 << width) - 1) << to);
  };
  return {half(lanes.low), half(lanes.high)};
}

JAXGGML_FN Lanes from_words(auto word) {
  const auto at = [&](int i) { return static_cast<uint32_t>(word(i)); };
  return {vreinterpretq_u8_u32(uint32x4_t{at(0), at(1), at(2), at(3)}),
          vreinterpretq_u8_u32(uint32x4_t{at(4), at(5), at(6), at(7)})};
}

// All ones in lane i if bit i of `word` is set.
JAXGGML_FN Lanes lane_mask(uint32_t word) {
  const uint8x16_t bytes = vreinterpretq_u8_u32(vdupq_n_u32(word));
  const uint8x16_t bit_of_lane = vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201));
  const auto half = [&](uint8_t first) {
    const uint8x16_t byte_of_lane = vcombine_u8(vdup_n_u8(first), vdup_n_u8(first + 1));
    return vtstq_u8(vqtbl1q_u8(bytes, byte_of_lane), bit_of_lane);
  };
  return {half(0), half(2)};
}

JAXGGML_FN Lanes spread_bits(uint32_t word, int to) { return field(lane_mask(word), to, 1, to); }

JAXGGML_FN Lanes negate_lanes(Lanes lanes, uint32_t word) {
  const Lanes mask = lane_mask(word);
  return {(lanes.low ^ mask.low) - mask.low, (lanes.high ^ mask.high) - mask.high};
}

JAXGGML_FN Lanes negate_where(Lanes lanes, auto signs) {
  const auto byte = [&](int i) { return (signs(i) & 0xFF) << 8 * i; };
  return negate_lanes(lanes, byte(0) | byte(1) | byte(2) | byte(3));
}

JAXGGML_FN Lanes trits(Lanes lanes, auto digit) {
  const Lanes powers = from_words([&](int i) { return power_of_three(digit(i)) * 0x01010101u; });
  // The front digit counts the thirds of 256 that a byte has passed. A true comparison is −1.
  const auto front_digit = [](uint8x16_t bytes) {
    return -(vcgtq_u8(bytes, vdupq_n_u8(85)) + vcgtq_u8(bytes, vdupq_n_u8(170)));
  };
  return {front_digit(lanes.low * powers.low), front_digit(lanes.high * powers.high)};
}

JAXGGML_FN Lanes swap_middle_quarters(Lanes lanes) {
  return {vcombine_u8(vget_low_u8(lanes.low), vget_low_u8(lanes.high)),
          vcombine_u8(vget_high_u8(lanes.low), vget_high_u8(lanes.high))};
}

struct Block : BlockScalars {
  JAXGGML_FN float f16(int at) const { return load<__fp16>(data + at); }
  JAXGGML_FN Lanes bytes(int at) const { return {vld1q_u8(data + at), vld1q_u8(data + at + 16)}; }

  JAXGGML_FN Lanes nibbles(int at) const {
    const uint8x16_t both = vld1q_u8(data + at);
    return {both & 15, both >> 4};
  }

  JAXGGML_FN Lanes lookup_nibbles(int at, Table16 table) const {
    const uint8x16_t values = from_words([&](int i) { return table.words[i % 4]; }).low;
    const Lanes index = nibbles(at);
    return {vqtbl1q_u8(values, index.low), vqtbl1q_u8(values, index.high)};
  }

  JAXGGML_FN Lanes bit_pairs(int at) const {
    const uint8x16_t packed = vcombine_u8(vld1_u8(data + at), vdup_n_u8(0));
    const uint8x16_t byte_of_lane = {0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3};
    const int8x16_t shifts = {0, -2, -4, -6, 0, -2, -4, -6, 0, -2, -4, -6, 0, -2, -4, -6};
    const auto half = [&](uint8x16_t sources) {
      return vshlq_u8(vqtbl1q_u8(packed, sources), shifts) & 3;
    };
    return {half(byte_of_lane), half(byte_of_lane + 4)};
  }

  JAXGGML_FN Lanes grid4(auto index) const {
    return from_words([&](int i) { return grid[index(i)]; });
  }

  JAXGGML_FN Lanes grid8(auto index) const {
    const auto entry = [&](int i) { return load<uint8x8_t>(grid + 2 * index(i)); };
    return {vcombine_u8(entry(0), entry(1)), vcombine_u8(entry(2), entry(3))};
  }
};

// The rest is for the kernels in cpu/, not for formats.

// Writes word j of run i to `to[j * pitch + i]`.
JAXGGML_FN void transpose_words(const Lanes (&runs)[8], int32_t* to, int pitch) {
  for (int i = 0; i < 8; i += 4) {
    for (int half = 0; half < 2; ++half) {
      uint8x16_t square[4];
      for (int k = 0; k < 4; ++k) square[k] = half ? runs[i + k].high : runs[i + k].low;
      int32_t words[16];
      memcpy(words, square, sizeof words);
      const int32x4x4_t columns = vld4q_s32(words);
      for (int j = 0; j < 4; ++j) vst1q_s32(to + (4 * half + j) * pitch + i, columns.val[j]);
    }
  }
}

// Writes the sum of each register's lanes.
JAXGGML_FN void store_totals(float* to, const Floats (&x)[4]) {
  vst1q_f32(to, vpaddq_f32(vpaddq_f32(x[0], x[1]), vpaddq_f32(x[2], x[3])));
}

}  // namespace jaxggml::inline JAXGGML_TARGET
