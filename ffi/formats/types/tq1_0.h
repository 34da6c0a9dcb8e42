#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// 32 bytes of five base-3 digits | 16 bytes of five | 4 bytes of four | f16 d.
// Each of the three parts gives the first digit of all its bytes, then the second, and so on.
struct TQ1_0 : BlockFormat<34, 256, 54> {
  static constexpr int kZero = 1;

  JAXGGML_FN static Run decode(auto block, int run) {
    // Of the block's sixteen half runs, ten are from the first part and five from the second.
    const auto half = [&](int i) { return 2 * run + i / 4; };
    const Lanes bytes = from_words([&](int i) {
      return block.u32(half(i) < 10 ? 4 * i : half(i) < 15 ? 32 + i % 4 * 4 : 48);
    });
    const auto digit = [&](int i) {
      return half(i) < 10 ? run : half(i) < 15 ? half(i) - 10 : i % 4;
    };
    return {trits(bytes, digit), {block.f16(52)}};
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
