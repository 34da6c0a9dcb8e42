#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// Sign, 4 exponent bits with bias 7, 3 mantissa bits. No infinity; 0x7F and 0xFF are NaN.
struct F8_E4M3 : FloatFormat<43, uint8_t> {
  JAXGGML_FN static float value(uint32_t word, int i) {
#if __CUDA_ARCH__ >= 890
    uint32_t pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
        : "=r"(pair)
        : "h"(static_cast<uint16_t>(word >> i / 2 * 16)));
    return half_to_float(pair >> i % 2 * 16);
#else
    // Put in a half's fields, the bits mean 2^-8 of the value. Only NaN's magnitude carries into
    // bit 7, which then fills the half's exponent.
    const uint32_t byte = word >> 8 * i, magnitude = byte & 0x7F;
    return 256 * half_to_float((byte & 0x80) << 8 | (magnitude | ((magnitude + 1) & 0x80)) << 7);
#endif
  }

  JAXGGML_FN static uint8_t encode(float x) {
    const uint32_t sign = bits_as<uint32_t>(x) >> 24 & 0x80;
    return sign | (x != x ? 0x7F : narrow_magnitude(fminf(fabsf(x), 448), 3, 7));
  }

#ifdef JAXGGML_AVX2
  JAXGGML_FN static Floats values(const uint8_t* bytes) {
    // As in `value`. Widening with the sign puts it in a half's sign bit and its top exponent bit.
    const __m128i wide =
        _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(load<int64_t>(bytes))), 7);
    const __m128i magnitude = wide & _mm_set1_epi16(0x3F80);
    const __m128i nan = _mm_cmpeq_epi16(magnitude, _mm_set1_epi16(0x3F80));
    return 256 * _mm256_cvtph_ps((wide & _mm_set1_epi16(~0x4000)) | nan);
  }
#endif
};

}  // namespace jaxggml::inline JAXGGML_TARGET
