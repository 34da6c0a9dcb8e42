#pragma once

#include "formats/iq.h"

namespace jaxggml::inline JAXGGML_TARGET {

JAXGGML_TABLE kIq2XsGrid[] = {JAXGGML_IQ2_XS_WORDS};

// f16 d | per 8 values, 16 bits: a 9-bit index and 7 signs | 16 4-bit scales.
struct IQ2_XS : BlockFormat<17, 256, 74> {
  static constexpr int kGroup = 16;
  static constexpr bool kSigned = true;
  static constexpr int kGridBytes = sizeof(kIq2XsGrid);
  JAXGGML_FN static const uint32_t* grid() { return kIq2XsGrid; }

  JAXGGML_FN static Run decode(auto block, int run) {
    const auto entries = block.range8(2 + 8 * run);
    const Lanes magnitudes = block.grid8([&](int i) { return entries.u16(2 * i) & 511; });
    const uint32_t scales = block.u8(66 + run);
    const float d = block.f16(0) / 8;
    return {negate_where(magnitudes, [&](int i) { return with_parity(entries.u16(2 * i) >> 9); }),
            {odd_scale(d, scales & 15), odd_scale(d, scales >> 4)}};
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block block) { return nibble_scales(block, 66); }

  JAXGGML_FN static auto span_codes(Block block) {
    const EightInts pairs[2] = {alternate_words(block, 2, 0), alternate_words(block, 2, 1)};
    const auto index = [&](int i) { return bit_field(pairs[i / 2], i % 2 * 16, 9); };
    const auto signs = [&](int i) { return bit_field(pairs[i / 2], i % 2 * 16 + 9, 7) << 8 * i; };
    return GridRuns<IQ2_XS, 4>(index, with_parities(signs(0) | signs(1) | signs(2) | signs(3)));
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
