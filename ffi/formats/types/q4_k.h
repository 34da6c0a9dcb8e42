#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// f16 d | f16 dmin | 12 bytes of 6-bit scales and mins | 128 bytes of nibble planes.
struct Q4_K : BlockFormat<12, 256, 144> {
  static constexpr bool kHasMin = true;

  JAXGGML_FN static Run decode(auto block, int run) {
    return with_header(block, run, field(block.bytes(16 + run / 2 * 32), run % 2 * 4, 4));
  }

  // The first four scales fill the low six bits of word 1, and their mins those of word 2. The last
  // four take a nibble from word 3 and the two bits that the first four left over.
  JAXGGML_FN static Run with_header(auto block, int run, Lanes codes) {
    const auto six_bits = [&](int which) {
      const uint32_t word = block.u32(4 + 4 * which);
      const uint32_t late = (block.u32(12) >> 4 * which & 0x0F0F0F0F) | (word >> 2 & 0x30303030);
      return byte_of(run & 4 ? late : word & 0x3F3F3F3F, run % 4);
    };
    return {codes, {block.f16(0) * six_bits(0)}, {block.f16(2) * six_bits(1)}};
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block block) {
    const auto six_bits = [&](int which) {
      const uint32_t word = block.u32(4 + 4 * which);
      const uint64_t late = (block.u32(12) >> 4 * which & 0x0F0F0F0F) | (word >> 2 & 0x30303030);
      return to_floats(widen_bytes((word & 0x3F3F3F3F) | late << 32));
    };
    return {{block.f16(0) * six_bits(0)}, {block.f16(2) * six_bits(1)}};
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
