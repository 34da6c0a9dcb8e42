#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// 16 bytes of 4-bit scale and min | 64 bytes of 2-bit planes | f16 d | f16 dmin.
struct Q2_K : BlockFormat<10, 256, 84> {
  static constexpr int kGroup = 16;
  static constexpr bool kHasMin = true;

  JAXGGML_FN static Run decode(auto block, int run) {
    const uint32_t word = block.u32(run / 2 * 4);
    const uint32_t scales = word & 0x0F0F0F0F, mins = word >> 4 & 0x0F0F0F0F;
    const float d = block.f16(80), dmin = block.f16(82);
    const int first = run % 2 * 2;
    return {field(block.bytes(16 + run / 4 * 32), run % 4 * 2, 2),
            {d * byte_of(scales, first), d * byte_of(scales, first + 1)},
            {dmin * byte_of(mins, first), dmin * byte_of(mins, first + 1)}};
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block block) {
    const EightInts first = bytes(block, 0), second = bytes(block, 8);
    const float d = block.f16(80), dmin = block.f16(82);
    return {{d * to_floats(first & 15), d * to_floats(second & 15)},
            {dmin * to_floats(first >> 4 & 15), dmin * to_floats(second >> 4 & 15)}};
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
