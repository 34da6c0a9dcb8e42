#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// IEEE single precision.
struct F32 : FloatFormat<0, uint32_t> {
  JAXGGML_FN static float value(uint32_t word, int) { return bits_as<float>(word); }
  JAXGGML_FN static uint32_t encode(float x) { return bits_as<uint32_t>(x); }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
