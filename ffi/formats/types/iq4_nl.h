#pragma once

#include "formats/encoding.h"

namespace jaxggml::inline JAXGGML_TARGET {

// f16 d | 16 bytes of nibbles, which index a table of unevenly spaced values.
struct IQ4_NL : BlockFormat<20, 32, 18> {
  static constexpr bool kSigned = true;
  JAXGGML_FN static Table16 table() { return {{JAXGGML_IQ4_WORDS}}; }

  JAXGGML_FN static Run decode(auto block, int) {
    return {block.lookup_nibbles(2, table()), {block.f16(0)}};
  }

  // Tries 16 ways to map the peak near an end of the table, fits the step to each by least squares
  // weighted by x², and keeps the best. The order of the arithmetic decides ties as in ggml.
  JAXGGML_FN static void encode(const float* x, uint8_t* block) {
    const float peak = signed_peak(x);
    float d = isfinite(peak) ? 0 : peak;
    if (isfinite(peak) && fabsf(peak) >= 1e-15f) {
      const Fit first = fit(x, 1 / (peak / 127));
      d = first.norm > 0 ? first.cross / first.norm : 0;
      float merit = d * first.cross;
      for (int target = -134; target <= -120; ++target) {
        const auto [cross, norm] = fit(x, target / peak);
        if (norm > 0 && cross * cross > merit * norm) {
          d = cross / norm;
          merit = d * cross;
        }
      }
    }
    uint8_t codes[32];
    for (int i = 0; i < 32; ++i) codes[i] = nearest(inverse_or_zero(d) * x[i]);
    put_half(block, d);
    put_nibbles(block + 2, codes);
  }

 private:
  struct Fit {
    float cross, norm;
  };

  JAXGGML_FN static Fit fit(const float* x, float inverse) {
    Fit sums{};
    for (int i = 0; i < 32; ++i) {
      const float level = table()[nearest(inverse * x[i])], weighted = x[i] * x[i] * level;
      sums.cross += weighted * x[i];
      sums.norm += weighted * level;
    }
    return sums;
  }

  JAXGGML_FN static int nearest(float x) {
    int below = 0;
    for (int i = 1; i < 15; ++i) below += x >= table()[i];
    return x - table()[below] < table()[below + 1] - x ? below : below + 1;
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
