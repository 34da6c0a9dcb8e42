#pragma once

#include "formats/types/iq4_nl.h"

namespace jaxggml::inline JAXGGML_TARGET {

// f16 d | 8 × 2 high scale bits | 8 × 4 low scale bits | per run, IQ4_NL's 16 bytes of nibbles.
struct IQ4_XS : BlockFormat<23, 256, 136> {
  static constexpr bool kSigned = true;
  static constexpr bool kSlowToDecode = true;

  JAXGGML_FN static Run decode(auto block, int run) {
    const int scale = bit_field(block.u32(4), 4 * run, 4) | bit_field(block.u16(2), 2 * run, 2)
                                                                << 4;
    return {block.lookup_nibbles(8 + 16 * run, IQ4_NL::table()), {block.f16(0) * (scale - 32)}};
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block block) {
    const EightInts scales = bit_fields(block.u32(4), 4) | bit_fields(block.u16(2), 2) << 4;
    return {{block.f16(0) * to_floats(scales - 32)}};
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
