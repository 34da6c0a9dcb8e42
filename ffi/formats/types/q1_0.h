#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// f16 d | one bit per value, set for +d and clear for −d.
struct Q1_0 : BlockFormat<41, 128, 18> {
  static constexpr int kZero = 1;

  JAXGGML_FN static Run decode(auto block, int run) {
    return {spread_bits(block.u32(2 + 4 * run), 1), {block.f16(0)}};
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
