#pragma once

#include "formats/types/mxfp4.h"

namespace jaxggml::inline JAXGGML_TARGET {

// 4 unsigned E4M3 scales | per 16 values, 8 bytes of E2M1 nibbles.
struct NVFP4 : BlockFormat<40, 64, 36> {
  static constexpr int kGroup = 16;
  static constexpr bool kSigned = true;
  static constexpr bool kSlowToDecode = true;

  JAXGGML_FN static Run decode(auto block, int run) {
    return {swap_middle_quarters(block.lookup_nibbles(4 + 16 * run, MXFP4::table())),
            {step(block.u8(2 * run)), step(block.u8(2 * run + 1))}};
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block span) {
    typedef uint8_t SixteenBytes __attribute__((vector_size(16)));
    typedef uint32_t FourWords __attribute__((vector_size(16)));
    const auto word = [&](int i) { return span.u32(i * kBytes); };
    const auto bytes = SixteenBytes(FourWords{word(0), word(1), word(2), word(3)});
    const SixteenBytes kept = bytes & 0x7F & SixteenBytes(bytes != 0x7F);
    const auto part = [&](int at) {
      const auto wide = eight<EightShorts>([&](int i) -> uint16_t { return kept[at + i]; });
      return 128 * widen_halves(wide << 7);
    };
    return {{part(0), part(8)}};
  }
#endif

 private:
  // Half the scale. As on ggml's CPU backend, 0x7F is zero and the top bit is otherwise ignored.
  JAXGGML_FN static float step(uint32_t scale) {
    return scale == 0x7F ? 0 : 128 * half_to_float((scale & 0x7F) << 7);
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
