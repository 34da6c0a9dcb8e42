#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// IEEE half precision.
struct F16 : FloatFormat<1, uint16_t> {
  JAXGGML_FN static float value(uint32_t word, int i) { return half_to_float(word >> 16 * i); }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
