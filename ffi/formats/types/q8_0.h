#pragma once

#include "formats/encoding.h"

namespace jaxggml::inline JAXGGML_TARGET {

// f16 d | 32 int8 codes.
struct Q8_0 : BlockFormat<8, 32, 34> {
  static constexpr bool kSigned = true;

  JAXGGML_FN static Run decode(auto block, int) { return {block.bytes(2), {block.f16(0)}}; }

  JAXGGML_FN static void encode(const Fragment& x, uint8_t* block) {
    const float d = largest_magnitude(x) / 127, inverse = inverse_or_zero(d);
    put_half(block, d);
    for (int i = 0; i < Fragment::kCount; ++i) {
      block[2 + x.place_of(i)] = truncate_into(roundf(x[i] * inverse), -127, 127);
    }
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block span) { return {{halves(span, 0, kBytes)}}; }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
