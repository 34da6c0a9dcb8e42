#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// 32 bytes of five base-3 digits | 16 bytes of five | 4 bytes of four | f16 d.
// Each of the three parts gives the first digit of all its bytes, then the second, and so on.
struct TQ1_0 : BlockFormat<34, 256, 54> {
  static constexpr int kZero = 1;

  JAXGGML_FN static Run decode(auto block, int run) {
    if (run < 5) return {trits(block.bytes(0), [&](int) { return run; }), {block.f16(52)}};
    // The other 96 values are 20 words' worth from the second part, then 4 from the third.
    const int first = 8 * (run - 5);
    const Lanes bytes =
        from_words([&](int i) { return block.u32(first + i < 20 ? 32 + i % 4 * 4 : 48); });
    const auto digit = [&](int i) { return first + i < 20 ? (first + i) / 4 : i % 4; };
    return {trits(bytes, digit), {block.f16(52)}};
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
