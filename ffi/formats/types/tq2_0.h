#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// 64 bytes of 2-bit planes | f16 d.
struct TQ2_0 : BlockFormat<35, 256, 66> {
  static constexpr int kZero = 1;

  JAXGGML_FN static Run decode(auto block, int run) {
    return {field(block.bytes(run / 4 * 32), run % 4 * 2, 2), {block.f16(64)}};
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
