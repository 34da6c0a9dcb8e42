#pragma once

#include "formats/iq.h"

namespace jaxggml::inline JAXGGML_TARGET {

JAXGGML_TABLE kIq2XxsGrid[] = {JAXGGML_IQ2_XXS_WORDS};

// f16 d | per run: 4 index bytes, then 32 bits of 4 × 7 signs and a 4-bit scale.
struct IQ2_XXS : BlockFormat<16, 256, 66> {
  static constexpr bool kSigned = true;
  static constexpr int kGridBytes = sizeof(kIq2XxsGrid);
  JAXGGML_FN static const uint32_t* grid() { return kIq2XxsGrid; }

  JAXGGML_FN static Run decode(auto block, int run) {
    const auto bytes = block.range8(2 + 8 * run);
    const Lanes magnitudes = block.grid8([&](int i) { return bytes.u8(i); });
    return with_signs_and_scale(magnitudes, bytes.u32(4), block.f16(0) / 8);
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block block) {
    return {{odd_scales(block.f16(0) / 8, alternate_words(block, 2, 1) >> 28 & 15)}};
  }

  JAXGGML_FN static auto span_codes(Block block) {
    const auto index = [&, low = alternate_words(block, 2, 0)](int i) {
      return bit_field(low, 8 * i, 8);
    };
    return GridRuns<IQ2_XXS, 4>(index, signs_of_sevens(alternate_words(block, 2, 1)));
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
