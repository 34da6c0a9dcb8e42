// SIMD versions of the encoders in formats/ that need no search, with a block in each lane. Each
// operation rounds as it does there, so ordinary blocks get the same bytes.
#pragma once

#include "search/blocks.h"

namespace jaxggml::inline JAXGGML_TARGET::search {

// Codes in [0, 2 · kZero), with the first value of the largest magnitude at code 0.
template <int kZero>
struct Centered {
  Floats d;
  Ints codes[32];

  JAXGGML_FN explicit Centered(Group<32> block) {
    Floats peak = {}, size = {};
    for (int i = 0; i < 32; ++i) {
      peak = magnitude(block.x[i]) > size ? block.x[i] : peak;
      size = greater(size, magnitude(block.x[i]));
    }
    const Floats step = peak / float{-kZero}, inverse = ratio_or_zero(all(1), step);
    for (int i = 0; i < 32; ++i) {
      codes[i] = to_ints(clamp(block.x[i] * inverse + (kZero + 0.5f), 0, 2 * kZero - 1));
    }
    d = kHalf.nearest(step);
  }
};

// Codes in [0, kTop], spread evenly from the lowest value to the highest.
template <int kTop>
struct FromLowest {
  Floats d, min;
  Ints codes[32];

  JAXGGML_FN explicit FromLowest(Group<32> block) {
    const Floats lowest = block.lowest(), step = (block.highest() - lowest) / float{kTop};
    const Floats inverse = ratio_or_zero(all(1), step);
    for (int i = 0; i < 32; ++i) {
      codes[i] = to_ints(clamp((block.x[i] - lowest) * inverse + 0.5f, 0, kTop));
    }
    d = kHalf.nearest(step), min = -kHalf.nearest(lowest);
  }
};

// Codes in [−127, 127], with ties away from zero.
struct SignedBytes {
  Floats d;
  Ints codes[32];

  JAXGGML_FN explicit SignedBytes(Group<32> block) {
    const Floats step = magnitude(block.peak()) / 127, inverse = ratio_or_zero(all(1), step);
    for (int i = 0; i < 32; ++i) {
      // A half itself would carry the float just below it up to one.
      codes[i] = to_ints(block.x[i] * inverse + with_sign_of(block.x[i], all(0x1.fffffep-2f)));
    }
    d = kHalf.nearest(step);
  }
};

// E2M1 under a power of two, with ties towards zero.
struct PowerOfTwo {
  Ints exponent;
  Ints codes[32];

  JAXGGML_FN explicit PowerOfTwo(Group<32> block) {
    const Floats peak = magnitude(block.peak());
    const Floats logarithm =
        from_lanes<Floats>([&](int i) { return float(log2(double{peak[i]})); });
    const Floats raised = clamp(logarithm, -125, 125);
    exponent = to_ints(raised) + (to_floats(to_ints(raised)) > raised) + 125;  // Rounds down.
    const Floats inverse = bits_as<Floats>((254 - exponent) << 23);
    constexpr float kMidpoints[] = {0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5};
    for (int i = 0; i < 32; ++i) {
      const Floats x = block.x[i] * inverse;
      codes[i] = (x < -kMidpoints[0]) & 8;
      for (const float midpoint : kMidpoints) codes[i] -= magnitude(x) > midpoint;
    }
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET::search
