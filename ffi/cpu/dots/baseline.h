// dots.h for any CPU.
#pragma once

#include "cpu/dots/narrow.h"

namespace jaxggml::inline JAXGGML_TARGET {

inline constexpr int kTileRegisters = 2, kTileTokens = 3;

// As 16-bit lanes, the even and the odd bytes each widen with shifts, and no product overflows.
JAXGGML_FN Dots dots_of_four(Dots codes, Dots x) {
  typedef int16_t Shorts __attribute__((vector_size(16)));
  const Shorts a = Shorts(codes), b = Shorts(x);
  const Dots pairs = Dots((a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8));
  return (pairs << 16 >> 16) + (pairs >> 16);
}

template <bool kSigned>
JAXGGML_FN Dots partial_dots(const Lanes (&runs)[1], const int8_t* x) {
  const Dots low = dots_of_four(load<Dots>(runs[0].bytes), load<Dots>(x));
  const Dots high = dots_of_four(load<Dots>(runs[0].bytes + 16), load<Dots>(x + 16));
  return Dots{low[0], low[1], high[0], high[1]} + Dots{low[2], low[3], high[2], high[3]};
}

template <bool kSigned>
JAXGGML_FN Dots add_dots(Dots dots, Dots codes, int32_t x) {
  return dots + dots_of_four(codes, x + Dots{});
}

}  // namespace jaxggml::inline JAXGGML_TARGET
