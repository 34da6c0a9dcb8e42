#pragma once

#include "formats/types/q4_k.h"

namespace jaxggml::inline JAXGGML_TARGET {

// Q4_K's 16-byte header | 32 bytes of fifth bits | 128 bytes of nibble planes.
struct Q5_K : BlockFormat<13, 256, 176> {
  static constexpr bool kHasMin = true;

  JAXGGML_FN static Run decode(auto block, int run) {
    const Lanes low = field(block.bytes(48 + run / 2 * 32), run % 2 * 4, 4);
    return Q4_K::with_header(block, run, low | field(block.bytes(16), run, 1, 4));
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block block) { return Q4_K::span_scales(block); }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
