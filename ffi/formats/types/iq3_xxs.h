#pragma once

#include "formats/iq.h"

namespace jaxggml::inline JAXGGML_TARGET {

JAXGGML_TABLE kIq3XxsGrid[] = {JAXGGML_IQ3_XXS_WORDS};

// f16 d | 64 index bytes | per run, 32 bits of 4 × 7 signs and a 4-bit scale.
struct IQ3_XXS : BlockFormat<18, 256, 98> {
  static constexpr bool kSigned = true;
  static constexpr int kGridBytes = sizeof(kIq3XxsGrid);
  JAXGGML_FN static const uint32_t* grid() { return kIq3XxsGrid; }

  JAXGGML_FN static Run decode(auto block, int run) {
    const auto indices = block.range8(2 + 8 * run);
    const Lanes magnitudes = block.grid4([&](int i) { return indices.u8(i); });
    return with_signs_and_scale(magnitudes, block.u32(66 + 4 * run), block.f16(0) / 4);
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
