#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// The upper half of a float32.
struct BF16 : FloatFormat<30, uint16_t> {
  JAXGGML_FN static float value(uint32_t word, int i) { return bfloat_to_float(word >> 16 * i); }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
