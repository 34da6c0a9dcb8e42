#pragma once

#include "formats/iq.h"

namespace jaxggml::inline JAXGGML_TARGET {

JAXGGML_TABLE kIq3SGrid[] = {JAXGGML_IQ3_S_WORDS};

// f16 d | 64 low index bytes | 64 high index bits | 32 sign bytes | 8 4-bit scales.
struct IQ3_S : BlockFormat<21, 256, 110> {
  static constexpr bool kSigned = true;
  static constexpr int kGridBytes = sizeof(kIq3SGrid);
  static constexpr int kGridEntryBytes = 4;
  JAXGGML_FN static const uint32_t* grid() { return kIq3SGrid; }

  JAXGGML_FN static Run decode(auto block, int run) {
    const auto low = block.range8(2 + 8 * run);
    const auto signs = block.range4(74 + 4 * run);
    const uint32_t high = block.u8(66 + run);
    const Lanes magnitudes =
        block.grid4([&](int i) { return low.u8(i) | bit_field(high, i, 1) << 8; });
    return {negate_where(magnitudes, [&](int i) { return signs.u8(i); }),
            {odd_scale(block.f16(0), bit_field(block.u32(106), 4 * run, 4))}};
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block block) {
    return {{odd_scales(block.f16(0), bit_fields(block.u32(106), 4))}};
  }

  JAXGGML_FN static auto span_codes(Block block) {
    const EightInts low[2] = {alternate_words(block, 2, 0), alternate_words(block, 2, 1)};
    const auto index = [&, high = bytes(block, 66)](int i) {
      return bit_field(low[i / 4], i % 4 * 8, 8) | bit_field(high, i, 1) << 8;
    };
    return GridRuns<IQ3_S, 8>(index, words(block, 74));
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
