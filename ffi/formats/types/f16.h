#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// IEEE half precision.
struct F16 : FloatFormat<1, uint16_t> {
  JAXGGML_FN static float value(uint32_t word, int i) { return half_to_float(word >> 16 * i); }
  JAXGGML_FN static uint16_t encode(float x) { return float_to_half(x); }

#ifdef JAXGGML_AVX2
  JAXGGML_FN static Floats values(const uint8_t* bytes) {
    return _mm256_cvtph_ps(load<__m128i>(bytes));
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
