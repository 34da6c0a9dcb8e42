#pragma once

#include "formats/encoding.h"

namespace jaxggml::inline JAXGGML_TARGET {

// f16 d | 16 bytes of nibbles, which index a table of unevenly spaced values.
struct IQ4_NL : BlockFormat<20, 32, 18> {
  static constexpr bool kSigned = true;
  static constexpr bool kSlowToDecode = true;
  JAXGGML_FN static Table16 table() { return {{JAXGGML_IQ4_WORDS}}; }

  JAXGGML_FN static Run decode(auto block, int) {
    return {block.lookup_nibbles(2, table()), {block.f16(0)}};
  }

  // Tries 16 ways to map the peak near an end of the table, fits the step to each by least squares
  // weighted by x², and keeps the best. The order of the arithmetic decides ties as in ggml.
  JAXGGML_FN static void encode(const Fragment& x, uint8_t* block) {
    const float peak = signed_peak(x);
    const float fitted = best_step(x, peak);
    const float d = !isfinite(peak) ? peak : fabsf(peak) >= 1e-15f ? fitted : 0;
    FragmentCodes codes;
    for (int i = 0; i < Fragment::kCount; ++i) codes[i] = nearest(inverse_or_zero(d) * x[i]);
    put_half(block, d);
    put_nibbles(block + 2, codes);
  }

#ifndef __CUDACC__
  JAXGGML_FN static SpanScales span_scales(Block span) {
    return {{ halves(span, 0, kBytes) }};
  }
#endif

 private:
  static constexpr int kWays = 16;
  static constexpr int kOwnWays = kWays / EncoderGroup::kSize;

  JAXGGML_FN static float best_step(const Fragment& x, float peak) {
    float inverses[kOwnWays], crosses[kOwnWays] = {}, norms[kOwnWays] = {};
    for (int i = 0; i < kOwnWays; ++i) {
      const int way = EncoderGroup::rank() * kOwnWays + i;
      inverses[i] = way == 0 ? 1 / (peak / 127) : (way - 135) / peak;
    }
    x.visit_all([&](float value) {
      for (int i = 0; i < kOwnWays; ++i) {
        const float level = level_of(nearest(inverses[i] * value)),
                    weighted = value * value * level;
        crosses[i] += weighted * value;
        norms[i] += weighted * level;
      }
    });
    float d = 0, merit = 0;
    JAXGGML_UNROLL
    for (int way = 0; way < kWays; ++way) {
      const float cross = EncoderGroup::of_member(crosses[way % kOwnWays], way / kOwnWays);
      const float norm = EncoderGroup::of_member(norms[way % kOwnWays], way / kOwnWays);
      if (way == 0 || (norm > 0 && cross * cross > merit * norm)) {
        d = norm > 0 ? cross / norm : 0;
        merit = d * cross;
      }
    }
    return d;
  }

  // Indexing the table at run time would move it to CUDA's local memory.
  JAXGGML_FN static float level_of(int code) {
#ifdef __CUDACC__
    const auto [a, b, c, d] = table().words;
    return static_cast<int8_t>(__byte_perm(code < 8 ? a : c, code < 8 ? b : d, code % 8));
#else
    return table()[code];
#endif
  }

  JAXGGML_FN static int nearest(float x) {
    int below = 0;
    for (int i = 1; i < 15; ++i) below += x >= table()[i];
    return x - level_of(below) < level_of(below + 1) - x ? below : below + 1;
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
