// dots.h for NEON with the dot-product instructions, which multiply signed bytes.
#pragma once

#include "cpu/dots/narrow.h"

namespace jaxggml::inline JAXGGML_TARGET {

inline constexpr int kTileRegisters = 4, kTileTokens = 3;

template <bool kSigned>
JAXGGML_FN Dots partial_dots(const Lanes (&runs)[1], const int8_t* x) {
  const auto half = [](uint8x16_t codes, const int8_t* values) {
    return vdotq_s32(vdupq_n_s32(0), vreinterpretq_s8_u8(codes), vld1q_s8(values));
  };
  return vpaddq_s32(half(runs[0].low, x), half(runs[0].high, x + 16));
}

template <bool kSigned>
JAXGGML_FN Dots add_dots(Dots dots, Dots codes, int32_t x) {
  return vdotq_s32(dots, vreinterpretq_s8_s32(codes), vreinterpretq_s8_s32(vdupq_n_s32(x)));
}

}  // namespace jaxggml::inline JAXGGML_TARGET
