#pragma once

#include "formats/encoding.h"

namespace jaxggml::inline JAXGGML_TARGET {

// f16 d | 32 fifth bits | 16 bytes of nibbles.
struct Q5_0 : BlockFormat<6, 32, 22> {
  static constexpr int kZero = 16;

  JAXGGML_FN static Run decode(auto block, int) {
    return {block.nibbles(6) | spread_bits(block.u32(2), 4), {block.f16(0)}};
  }

  JAXGGML_FN static void encode(const Fragment& x, uint8_t* block, Fit fit = Fit::kExtremes) {
    FragmentCodes codes;
    put_half(block, round_centered(x, kZero, fit, codes));
    put_fifth_bits(block + 2, codes);
    put_nibbles(block + 6, codes);
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block span) { return {{halves(span, 0, kBytes)}}; }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
