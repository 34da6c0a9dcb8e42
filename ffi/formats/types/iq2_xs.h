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
};

}  // namespace jaxggml::inline JAXGGML_TARGET
