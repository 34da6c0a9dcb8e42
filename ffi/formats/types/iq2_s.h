#pragma once

#include "formats/iq.h"

namespace jaxggml::inline JAXGGML_TARGET {

JAXGGML_TABLE kIq2SGrid[] = {JAXGGML_IQ2_S_WORDS};

// f16 d | 32 low index bytes | 32 sign bytes | 32 × 2 high index bits | 16 4-bit scales.
struct IQ2_S : BlockFormat<22, 256, 82> {
  static constexpr int kGroup = 16;
  static constexpr bool kSigned = true;
  static constexpr int kGridBytes = sizeof(kIq2SGrid);
  JAXGGML_FN static const uint32_t* grid() { return kIq2SGrid; }

  JAXGGML_FN static Run decode(auto block, int run) {
    const auto low = block.range4(2 + 4 * run), signs = block.range4(34 + 4 * run);
    const uint32_t high = block.u8(66 + run), scales = block.u8(74 + run);
    const Lanes magnitudes =
        block.grid8([&](int i) { return low.u8(i) | bit_field(high, 2 * i, 2) << 8; });
    const float d = block.f16(0) / 8;
    return {negate_where(magnitudes, [&](int i) { return signs.u8(i); }),
            {odd_scale(d, scales & 15), odd_scale(d, scales >> 4)}};
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block block) { return nibble_scales(block, 74); }

  JAXGGML_FN static auto span_codes(Block block) {
    const EightInts low = words(block, 2), high = bytes(block, 66);
    const auto index = [&](int i) {
      return bit_field(low, 8 * i, 8) | bit_field(high, 2 * i, 2) << 8;
    };
    return GridRuns<IQ2_S, 4>(index, words(block, 34));
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
