#pragma once

#include "formats/iq.h"

namespace jaxggml::inline JAXGGML_TARGET {

JAXGGML_TABLE kIq1Grid[] = {JAXGGML_IQ1_WORDS};

// f16 d | 32 low index bytes | per run, 16 bits: 4 × 3 high index bits, 3-bit scale, shift sign.
// A value is a ternary grid entry moved by an eighth, so codes count in eighths.
struct IQ1_S : BlockFormat<19, 256, 50> {
  static constexpr int kZero = 9;
  static constexpr int kGridBytes = sizeof(kIq1Grid);
  JAXGGML_FN static const uint32_t* grid() { return kIq1Grid; }

  JAXGGML_FN static Run decode(auto block, int run) {
    const auto low = block.range4(2 + 4 * run);
    const uint32_t high = block.u16(34 + 2 * run);
    const Lanes eighths =
        block.grid8([&](int i) { return low.u8(i) | bit_field(high, 3 * i, 3) << 8; });
    const Lanes shifts = from_words([&](int) { return shift(high >> 15); });
    return {eighths | shifts, {odd_scale(block.f16(0) / 8, bit_field(high, 12, 3))}};
  }

  // The grid holds 8 · value + 8, so against a zero of 9, adding 0 or 2 moves it down or up.
  JAXGGML_FN static uint32_t shift(bool down) { return down ? 0 : 0x02020202; }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block block) {
    return {{odd_scales(block.f16(0) / 8, bit_field(shorts(block, 34), 12, 3))}};
  }

  JAXGGML_FN static auto span_codes(Block block) {
    const EightInts low = words(block, 2), high = shorts(block, 34);
    const auto index = [&](int i) {
      return bit_field(low, 8 * i, 8) | bit_field(high, 3 * i, 3) << 8;
    };
    return GridRuns<IQ1_S, 4>(index, (high >> 15) - 1);
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
