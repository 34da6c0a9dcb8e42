#pragma once

#include "formats/iq.h"

namespace jaxggml::inline JAXGGML_TARGET {

JAXGGML_TABLE kIq3XxsGrid[] = {JAXGGML_IQ3_XXS_WORDS};

// f16 d | 64 index bytes | per run, 32 bits of 4 × 7 signs and a 4-bit scale.
struct IQ3_XXS : BlockFormat<18, 256, 98> {
  static constexpr bool kSigned = true;
  static constexpr int kGridBytes = sizeof(kIq3XxsGrid);
  static constexpr int kGridEntryBytes = 4;
  JAXGGML_FN static const uint32_t* grid() { return kIq3XxsGrid; }

  JAXGGML_FN static Run decode(auto block, int run) {
    const auto indices = block.range8(2 + 8 * run);
    const Lanes magnitudes = block.grid4([&](int i) { return indices.u8(i); });
    return with_signs_and_scale(magnitudes, block.u32(66 + 4 * run), block.f16(0) / 4);
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block block) {
    return {{odd_scales(block.f16(0) / 4, words(block, 66) >> 28 & 15)}};
  }

  // Its indices are whole bytes, which need no picking apart.
  JAXGGML_FN static auto span_codes(Block block) {
    return [block, signs = StoredWords(signs_of_sevens(words(block, 66)))](int run) {
      const auto index = [&](int i) -> size_t { return block.data[2 + 8 * run + i]; };
      return negate_lanes(block.grid4(index), signs[run]);
    };
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
