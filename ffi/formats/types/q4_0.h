#pragma once

#include "formats/encoding.h"

namespace jaxggml::inline JAXGGML_TARGET {

// f16 d | 16 bytes of nibbles.
struct Q4_0 : BlockFormat<2, 32, 18> {
  static constexpr int kZero = 8;

  JAXGGML_FN static Run decode(auto block, int) { return {block.nibbles(2), {block.f16(0)}}; }

  JAXGGML_FN static void encode(const Fragment& x, uint8_t* block, Fit fit = Fit::kExtremes) {
    FragmentCodes codes;
    put_half(block, round_centered(x, kZero, fit, codes));
    put_nibbles(block + 2, codes);
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block span) { return {{halves(span, 0, kBytes)}}; }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
