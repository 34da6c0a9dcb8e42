#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// The upper half of a float32.
struct BF16 : FloatFormat<30, uint16_t> {
  JAXGGML_FN static float value(uint32_t word, int i) { return bfloat_to_float(word >> 16 * i); }
  JAXGGML_FN static uint16_t encode(float x) { return float_to_bfloat(x); }

#ifdef JAXGGML_AVX2
  JAXGGML_FN static Floats values(const uint8_t* bytes) {
    return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load<__m128i>(bytes)), 16));
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
