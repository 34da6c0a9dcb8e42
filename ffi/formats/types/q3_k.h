#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// 32 bytes of third bits | 64 bytes of 2-bit planes | 12 bytes of 6-bit scales | f16 d.
struct Q3_K : BlockFormat<11, 256, 110> {
  static constexpr int kGroup = 16;
  static constexpr int kZero = 4;

  JAXGGML_FN static Run decode(auto block, int run) {
    const int quad = run / 2, first = run % 2 * 2;
    const uint32_t low = block.u32(96 + quad % 2 * 4) >> quad / 2 * 4 & 0x0F0F0F0F;
    const uint32_t scales = low | (block.u32(104) >> 2 * quad & 0x03030303) << 4;
    const float d = block.f16(108);
    return {
        field(block.bytes(32 + run / 4 * 32), run % 4 * 2, 2) | field(block.bytes(0), run, 1, 2),
        {d * (byte_of(scales, first) - 32), d * (byte_of(scales, first + 1) - 32)}};
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block block) {
    const uint64_t low = u64(block, 96), word = block.u32(104), high = word | word >> 2 << 32;
    const auto part = [&](int shift) {
      const uint64_t bytes = (low >> shift & in_every_byte(15)) | (high >> shift & in_every_byte(3))
                                                                      << 4;
      return block.f16(108) * to_floats(widen_bytes(bytes) - 32);
    };
    return {{part(0), part(4)}};
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
