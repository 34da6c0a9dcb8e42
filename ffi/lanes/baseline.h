// Implements lanes.h for any little-endian CPU, as loops that compilers can vectorize.
#pragma once

#define JAXGGML_TARGET baseline
#define JAXGGML_REGISTER_BYTES 16

#include "lanes/host.h"

namespace jaxggml::inline JAXGGML_TARGET {

struct Lanes {
  uint8_t bytes[32];
};

JAXGGML_FN Lanes from_bytes(auto byte) {
  Lanes lanes;
  for (int i = 0; i < 32; ++i) lanes.bytes[i] = byte(i);
  return lanes;
}

JAXGGML_FN Lanes from_words(auto word) {
  uint32_t words[8];
  for (int i = 0; i < 8; ++i) words[i] = word(i);
  return load<Lanes>(words);
}

JAXGGML_FN uint32_t word_of(const Lanes& lanes, int i) {
  return load<uint32_t>(lanes.bytes + 4 * i);
}

JAXGGML_FN Lanes operator|(Lanes a, Lanes b) {
  return from_bytes([&](int i) { return a.bytes[i] | b.bytes[i]; });
}

JAXGGML_FN Lanes field(Lanes lanes, int from, int width, int to = 0) {
  const uint32_t mask = ((1 << width) - 1) * 0x01010101u;
  return from_words([&](int i) { return (word_of(lanes, i) >> from & mask) << to; });
}

// Four bits as four bytes. The shifted copies that the product adds up do not overlap.
JAXGGML_FN uint32_t spread_nibble(uint32_t bits) { return (bits & 15) * 0x00204081u & 0x01010101u; }

JAXGGML_FN Lanes spread_bits(uint32_t word, int to) {
  return from_words([&](int i) { return spread_nibble(word >> 4 * i) << to; });
}

JAXGGML_FN Lanes negate_where(Lanes lanes, auto signs) {
  return from_words([&](int i) {
    const uint32_t ones = spread_nibble(signs(i / 2) >> i % 2 * 4);
    return (word_of(lanes, i) ^ ones * 0xFF) + ones;
  });
}

JAXGGML_FN Lanes negate_lanes(Lanes lanes, uint32_t word) {
  return negate_where(lanes, [&](int i) { return word >> 8 * i; });
}

JAXGGML_FN Lanes trits(Lanes lanes, auto digit) {
  return from_bytes(
      [&](int i) { return (lanes.bytes[i] * power_of_three(digit(i / 4)) & 0xFF) * 3 >> 8; });
}

JAXGGML_FN Lanes swap_middle_quarters(Lanes lanes) {
  return from_words([&](int i) { return word_of(lanes, i >= 2 && i < 6 ? i ^ 6 : i); });
}

struct Block : BlockScalars {
  JAXGGML_FN float f16(int at) const { return half_to_float(u16(at)); }
  JAXGGML_FN Lanes bytes(int at) const { return load<Lanes>(data + at); }

  JAXGGML_FN Lanes nibbles(int at) const {
    Lanes lanes;
    for (int i = 0; i < 16; ++i) lanes.bytes[i] = data[at + i] & 15;
    for (int i = 0; i < 16; ++i) lanes.bytes[16 + i] = data[at + i] >> 4;
    return lanes;
  }

  JAXGGML_FN Lanes lookup_nibbles(int at, Table16 table) const {
    const Lanes index = nibbles(at);
    const auto* values = reinterpret_cast<const uint8_t*>(table.words);
    return from_bytes([&](int i) { return values[index.bytes[i]]; });
  }

  JAXGGML_FN Lanes bit_pairs(int at) const {
    return from_bytes([&](int i) { return data[at + i / 4] >> i % 4 * 2 & 3; });
  }

  JAXGGML_FN Lanes grid4(auto index) const {
    return from_words([&](int i) { return grid[index(i)]; });
  }

  JAXGGML_FN Lanes grid8(auto index) const {
    uint64_t entries[4];
    for (int i = 0; i < 4; ++i) entries[i] = load<uint64_t>(grid + 2 * index(i));
    return load<Lanes>(entries);
  }
};

// The rest is for the kernels in cpu/, not for formats.

// Writes word j of run i to `to[j * pitch + i]`.
JAXGGML_FN void transpose_words(const Lanes (&runs)[8], int32_t* to, int pitch) {
  for (int j = 0; j < 8; ++j) {
    for (int i = 0; i < 8; ++i) to[j * pitch + i] = word_of(runs[i], j);
  }
}

// Writes the sum of each register's lanes.
JAXGGML_FN void store_totals(float* to, const Floats (&x)[4]) {
  const auto pairs = [](Floats a, Floats b) {
    return Floats{a[0], a[2], b[0], b[2]} + Floats{a[1], a[3], b[1], b[3]};
  };
  const Floats totals = pairs(pairs(x[0], x[1]), pairs(x[2], x[3]));
  memcpy(to, &totals, sizeof totals);
}

}  // namespace jaxggml::inline JAXGGML_TARGET
