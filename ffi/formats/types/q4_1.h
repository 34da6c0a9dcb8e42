#pragma once

#include "formats/encoding.h"

namespace jaxggml::inline JAXGGML_TARGET {

// f16 d | f16 lowest value | 16 bytes of nibbles.
struct Q4_1 : BlockFormat<3, 32, 20> {
  static constexpr bool kHasMin = true;

  JAXGGML_FN static Run decode(auto block, int) {
    return {block.nibbles(4), {block.f16(0)}, {-block.f16(2)}};
  }

  JAXGGML_FN static void encode(const Fragment& x, uint8_t* block, Fit fit = Fit::kExtremes) {
    FragmentCodes codes;
    const auto [d, lowest] = round_from_lowest(x, 15, fit, codes);
    put_half(block, d);
    put_half(block + 2, lowest);
    put_nibbles(block + 4, codes);
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block span) {
    return {{halves(span, 0, kBytes)}, {-halves(span, 2, kBytes)}};
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
