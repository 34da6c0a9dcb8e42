// Fits a block's step (its scale) by least squares, for the KV cache's formats with evenly spaced
// codes.
//
// In decoding, this runs once in each layer while the rest of the card waits, and its code has left
// the instruction caches by then. So it is written for few instructions, with loops left rolled.
#pragma once

#include "formats/fragment.h"

namespace jaxggml::inline JAXGGML_TARGET {

JAXGGML_FN uint32_t larger_key(uint32_t a, uint32_t b) { return a > b ? a : b; }

struct StepAndLowest {
  float d, lowest;
};

// Rounds the values in `origin` ± `radius` to codes in [0, top], in eight ways that each let the
// extremes reach a little further. It fits a step, and perhaps an offset, to each way's codes, and
// keeps the best. Way 3 is ggml's rounding. Each member of an encoder group tries its own ways.
template <bool kHasMin>
JAXGGML_FN StepAndLowest fit_codes(Fragment x, float origin, float radius, int top,
                                   FragmentCodes codes) {
  constexpr int kWays = 8, kOwnWays = kWays / EncoderGroup::kSize;
  constexpr float kReachStep = 0.26f;  // A quarter would put the extremes halfway between codes.
  const float zero = (top + 1) / 2, middle = kHasMin ? top / 2.f : zero;
  const float inverse = fabsf(radius) > 1e-30f ? quotient(1, radius) : 0;
  for (float& value : x.values) value = (value - origin) * inverse;
  const auto biased_code = [&](float unit, int way) {
    const float reach = multiply_add(way - 3, kReachStep / top, middle / top);
    return multiply_add(saturate(multiply_add(unit, reach, middle / top)), top, kRoundingBias);
  };

  float crosses[kOwnWays] = {}, norms[kOwnWays] = {}, levels[kOwnWays] = {}, units = 0;
#ifdef __CUDACC__
#pragma unroll 2
#endif
  for (int member = 0; member < EncoderGroup::kSize; ++member) {
    for (const float own : x.values) {
      const float unit = EncoderGroup::of_member(own, member);
      units += unit;
      for (int i = 0; i < kOwnWays; ++i) {
        const float level =
            biased_code(unit, EncoderGroup::rank() * kOwnWays + i) - (kRoundingBias + zero);
        crosses[i] = multiply_add(level, unit, crosses[i]);
        norms[i] = multiply_add(level, level, norms[i]);
        levels[i] += level;
      }
    }
  }

  // A way's merit is the squared error that it removes, and its last bits name the way.
  float slopes[kOwnWays];
  uint32_t merit = 0;
  for (int i = 0; i < kOwnWays; ++i) {
    if constexpr (kHasMin) {
      crosses[i] -= levels[i] * units / kRunValues;
      norms[i] -= levels[i] * levels[i] / kRunValues;
    }
    slopes[i] = norms[i] > 0 ? quotient(crosses[i], norms[i]) : 0;
    const uint32_t bits = bits_as<uint32_t>(slopes[i] * crosses[i]) & ~(kWays - 1u);
    merit = larger_key(merit, bits | (EncoderGroup::rank() * kOwnWays + i));
  }
  const int best = EncoderGroup::fold(merit, larger_key) % kWays;
  for (int i = 0; i < Fragment::kCount; ++i) codes[i] = bits_as<uint32_t>(biased_code(x[i], best));
  const float slope = EncoderGroup::of_member(slopes[best % kOwnWays], best / kOwnWays),
              d = slope * radius;
  if constexpr (!kHasMin) return {d, -d * zero};
  const float level = EncoderGroup::of_member(levels[best % kOwnWays], best / kOwnWays);
  return {d, origin + radius * (units - slope * level) / kRunValues - d * zero};
}

// Codes in [0, 2 · zero), with a value of the largest magnitude at or near code 0. Returns the
// step.
JAXGGML_FN float fit_centered(const Fragment& x, int zero, FragmentCodes codes) {
  // With its sign moved to the last bit, a float orders by magnitude, and NaN is above all.
  uint32_t key = 0;
  for (const float value : x.values) {
    key = larger_key(key, bits_as<uint32_t>(value) << 1 | bits_as<uint32_t>(value) >> 31);
  }
  key = EncoderGroup::fold(key, larger_key);
  return fit_codes<false>(x, 0, -bits_as<float>(key >> 1 | key << 31), 2 * zero - 1, codes).d;
}

JAXGGML_FN StepAndLowest fit_between(const Fragment& x, float lowest, float highest, int top,
                                     FragmentCodes codes) {
  const float radius = (highest - lowest) / 2;
  return fit_codes<true>(x, lowest + radius, radius, top, codes);
}

}  // namespace jaxggml::inline JAXGGML_TARGET
