#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// 128 bytes of nibble planes | 64 bytes of 2-bit planes | 16 int8 scales | f16 d.
struct Q6_K : BlockFormat<14, 256, 210> {
  static constexpr int kGroup = 16;
  static constexpr int kZero = 32;

  JAXGGML_FN static Run decode(auto block, int run) {
    const int half = run / 4, plane = run % 4;
    const Lanes low = field(block.bytes(64 * half + plane % 2 * 32), plane / 2 * 4, 4);
    const Lanes high = field(block.bytes(128 + 32 * half), 2 * plane, 2, 4);
    const float d = block.f16(208);
    const auto scale = [&](int i) { return d * static_cast<int8_t>(block.u8(192 + 2 * run + i)); };
    return {low | high, {scale(0), scale(1)}};
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block block) {
    const float d = block.f16(208);
    return {{d * to_floats(bytes(block, 192)), d * to_floats(bytes(block, 200))}};
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
