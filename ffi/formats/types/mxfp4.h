#pragma once

#include "formats/encoding.h"

namespace jaxggml::inline JAXGGML_TARGET {

// A power-of-two exponent | 16 bytes of E2M1 nibbles.
// E2M1 has halves, so the table holds its values doubled, and the scale is halved.
struct MXFP4 : BlockFormat<39, 32, 17> {
  static constexpr bool kSigned = true;
  static constexpr bool kSlowToDecode = true;
  static constexpr bool kSmallScales = false;
  static constexpr bool kHasSigns = true;
  JAXGGML_FN static Table16 table() { return {{JAXGGML_FP4_WORDS}}; }

  JAXGGML_FN static Run decode(auto block, int) {
    return {block.lookup_nibbles(1, table()), {step(block.u8(0))}};
  }

  JAXGGML_FN static auto decode_signs(auto block, int) {
    auto codes = block.signed_nibbles(1, table());
    return RunOf<decltype(codes)>{codes, {step(block.u8(0))}};
  }

  JAXGGML_FN static void encode(const Fragment& x, uint8_t* block) {
    const float peak = largest_magnitude(x);
    // A float32 logarithm, as in ggml: just below a power of two it can round up to it.
    const float magnitude = floorf(static_cast<float>(log2(static_cast<double>(peak))));
    const int exponent = isfinite(peak) ? truncate_into(magnitude + 125, 0, 254) : 255;
    if (EncoderGroup::rank() == 0) block[0] = exponent;
    const float d = step(exponent);
    FragmentCodes codes;
    for (int i = 0; i < Fragment::kCount; ++i) {
      int best = 0;
      float least = fabsf(x[i]);
      for (int code = 1; code < 16; ++code) {
        const float error = fabsf(table()[code] * d - x[i]);
        if (error < least) best = code, least = error;
      }
      // There is no NaN, so a block that is not finite gets the largest value, which overflows.
      codes[i] = isfinite(peak) ? best : 7;
    }
    put_nibbles(block + 1, codes);
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block span) {
    const EightInts exponents =
        eight<EightInts>([&](int i) -> int32_t { return span.u32(i * kBytes); }) & 0xFF;
    const EightInts normal = (exponents - 1) * (1 << 23), subnormal = (exponents + 1) << 21;
    return {{EightFloats(normal > subnormal ? normal : subnormal)}};
  }
#endif

 private:
  // 2^(exponent − 128), of which the lowest two are subnormal.
  JAXGGML_FN static float step(int exponent) {
    const int normal = (exponent - 1) * (1 << 23), subnormal = (exponent + 1) * (1 << 21);
    return bits_as<float>(normal > subnormal ? normal : subnormal);
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
