#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// IEEE single precision.
struct F32 : FloatFormat<0, uint32_t> {
  JAXGGML_FN static float value(uint32_t word, int) { return bits_as<float>(word); }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
