// The part of dots.h that instruction sets share if their registers have 16 bytes.
#pragma once

#include "lanes/eights.h"

namespace jaxggml::inline JAXGGML_TARGET {

using Dots = Ints;
using Sums = Floats;

inline constexpr int kDotLanes = 4, kRunsAtOnce = 1, kSignedBias = 0;

template <int kCount>
JAXGGML_FN Sums spread(EightFloats terms, int first) {
  const float a = terms[first], b = terms[first + kCount - 1];
  return Sums{a, a, b, b};
}

JAXGGML_FN float lane_total(Sums sums, EightFloats more) {
  sums += Sums{more[0], more[1], more[2], more[3]} + Sums{more[4], more[5], more[6], more[7]};
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

template <bool kSigned>
JAXGGML_FN Lanes for_dots(Lanes codes) {
  return codes;
}

JAXGGML_FN Dots settle(Dots settled, Dots dots) { return settled + dots; }
constexpr int steps_to_settle(int) { return 8; }

}  // namespace jaxggml::inline JAXGGML_TARGET
