#pragma once

#include "formats/encoding.h"

namespace jaxggml::inline JAXGGML_TARGET {

// f16 d | f16 lowest value | 32 fifth bits | 16 bytes of nibbles.
struct Q5_1 : BlockFormat<7, 32, 24> {
  static constexpr bool kHasMin = true;

  JAXGGML_FN static Run decode(auto block, int) {
    return {block.nibbles(8) | spread_bits(block.u32(4), 4), {block.f16(0)}, {-block.f16(2)}};
  }

  JAXGGML_FN static void encode(const Fragment& x, uint8_t* block, Fit fit = Fit::kExtremes) {
    FragmentCodes codes;
    const auto [d, lowest] = round_from_lowest(x, 31, fit, codes);
    put_half(block, d);
    put_half(block + 2, lowest);
    put_fifth_bits(block + 4, codes);
    put_nibbles(block + 8, codes);
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block span) {
    return {{halves(span, 0, kBytes)}, {-halves(span, 2, kBytes)}};
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
