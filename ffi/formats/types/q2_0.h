#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// f16 d | 2-bit codes, four consecutive ones to a byte.
struct Q2_0 : BlockFormat<42, 64, 18> {
  static constexpr int kZero = 1;

  JAXGGML_FN static Run decode(auto block, int run) {
    return {block.bit_pairs(2 + 8 * run), {block.f16(0)}};
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
