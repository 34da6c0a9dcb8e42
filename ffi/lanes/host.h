// The part of lanes.h's implementation that all CPU instruction sets share.
#pragma once

#include "core/numeric.h"

#define JAXGGML_TABLE alignas(32) inline constexpr uint32_t

namespace jaxggml::inline JAXGGML_TARGET {

// One register of 32-bit numbers.
typedef float Floats __attribute__((vector_size(JAXGGML_REGISTER_BYTES)));
typedef int32_t Ints __attribute__((vector_size(JAXGGML_REGISTER_BYTES)));
inline constexpr int kWidth = JAXGGML_REGISTER_BYTES / 4;

template <class T>
JAXGGML_FN T load(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

// To the L2 cache.
JAXGGML_FN void prefetch(const uint8_t* bytes, int count) {
  for (int i = 0; i < count; i += 64) __builtin_prefetch(bytes + i, 0, 2);
  __builtin_prefetch(bytes + count - 1, 0, 2);
}

JAXGGML_FN int byte_of(uint32_t word, int i) { return word >> 8 * i & 0xFF; }
JAXGGML_FN uint32_t count_bits(uint32_t word) { return __builtin_popcount(word); }

JAXGGML_FN int power_of_three(int exponent) {
  constexpr int kPowers[] = {1, 3, 9, 27, 81};
  return kPowers[exponent];
}

struct BlockScalars {
  const uint8_t* data;
  const uint32_t* grid;

  JAXGGML_FN uint32_t u8(int at) const { return data[at]; }
  JAXGGML_FN uint32_t u16(int at) const { return load<uint16_t>(data + at); }
  JAXGGML_FN uint32_t u32(int at) const { return load<uint32_t>(data + at); }
  JAXGGML_FN BlockScalars range4(int at) const { return {data + at, grid}; }
  JAXGGML_FN BlockScalars range8(int at) const { return range4(at); }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
