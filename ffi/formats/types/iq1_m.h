#pragma once

#include "formats/types/iq1_s.h"

namespace jaxggml::inline JAXGGML_TARGET {

// 32 low index bytes | per index, a nibble: 3 high bits and the shift sign | 4 × 16 bits: four
// 3-bit scales and a quarter of the f16 d.
struct IQ1_M : BlockFormat<29, 256, 56> {
  static constexpr int kGroup = 16;
  static constexpr int kZero = IQ1_S::kZero;
  static constexpr int kGridBytes = sizeof(kIq1Grid);
  JAXGGML_FN static const uint32_t* grid() { return kIq1Grid; }

  JAXGGML_FN static Run decode(auto block, int run) {
    const auto low = block.range4(4 * run);
    const uint32_t high = block.u16(32 + 2 * run);
    const Lanes eighths =
        block.grid8([&](int i) { return low.u8(i) | bit_field(high, 4 * i, 3) << 8; });
    const Lanes shifts =
        from_words([&](int word) { return IQ1_S::shift(high & 8 << word / 2 * 4); });

    const auto quarter = [&](int i) { return block.u16(48 + 2 * i) >> 12 << 4 * i; };
    const float d = half_to_float(quarter(0) | quarter(1) | quarter(2) | quarter(3)) / 8;
    const uint32_t scales = block.u16(48 + run / 2 * 2) >> run % 2 * 6;
    return {eighths | shifts, {odd_scale(d, scales & 7), odd_scale(d, bit_field(scales, 3, 3))}};
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block block) {
    const auto quarter = [&](int i) { return block.u16(48 + 2 * i) >> 12 << 4 * i; };
    const uint16_t half = quarter(0) | quarter(1) | quarter(2) | quarter(3);
    const EightFloats d = widen_halves(half + EightShorts{}) / 8;
    const auto part = [&](int at) {
      return d * odd_scales(1, bit_fields((block.u16(at) & 0xFFF) | block.u16(at + 2) << 12, 3));
    };
    return {{part(48), part(52)}};
  }

  JAXGGML_FN static auto span_codes(Block block) {
    const EightInts low = words(block, 0), high = shorts(block, 32);
    const auto index = [&](int i) {
      return bit_field(low, 8 * i, 8) | bit_field(high, 4 * i, 3) << 8;
    };
    const auto up = [&](int i) { return ((high & 8 << 4 * i) == 0) & 0xFF << 8 * i; };
    return GridRuns<IQ1_M, 4>(index, up(0) | up(1) | up(2) | up(3));
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
