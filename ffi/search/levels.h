// Levels are the values that codes stand for, before scaling. This file rounds to them.
//
// A set of levels has
//
//   static Moments round(Group<N> group, Floats inverse, Ints* codes);
//
// which rounds x · inverse, and writes a code for each `kPerCode` values unless `codes` is null. It
// also has `extent(group)`, the size by which the search for a scale starts.
#pragma once

#include "codebooks.h"
#include "search/blocks.h"

namespace jaxggml::inline JAXGGML_TARGET::search {

// What a group's error depends on once its levels are chosen.
struct Moments {
  Floats cross = {};  // The sum of w · level · x.
  Floats norm = {};   // The sum of w · level².

  JAXGGML_FN void add(Floats x, Floats w, Floats level) {
    const Floats weighted = w * level;
    cross += weighted * x;
    norm += weighted * level;
  }

  JAXGGML_FN void add(const Moments& other) { cross += other.cross, norm += other.norm; }

  JAXGGML_FN Floats best_scale() const { return ratio_or_zero(cross, norm); }

  // Less the sum of w · x², which no choice changes.
  JAXGGML_FN Floats error(Floats scale) const { return scale * (scale * norm - 2 * cross); }
};

// Levels that each value chooses for itself. `Self` has `nearest(x)`, and `code(level)`.
template <class Self>
struct ScalarLevels {
  static constexpr int kPerCode = 1;

  template <int N>
  JAXGGML_FN static Floats extent(Group<N> group) {
    return group.peak();
  }

  template <int N>
  JAXGGML_FN static Moments round(Group<N> group, Floats inverse, Ints* codes) {
    Moments moments;
    for (int i = 0; i < N; ++i) {
      const Floats level = Self::nearest(group.x[i] * inverse);
      moments.add(group.x[i], group.w[i], level);
      if (codes) codes[i] = Self::code(level);
    }
    return moments;
  }
};

// The integers from `kLow` to `kHigh`, with codes from 0.
template <int kLow, int kHigh>
struct Integers : ScalarLevels<Integers<kLow, kHigh>> {
  JAXGGML_FN static Floats nearest(Floats x) { return nearest_integer(x, kLow, kHigh); }
  JAXGGML_FN static Ints code(Floats level) { return to_ints(level) - kLow; }
};

// The odd numbers up to `kHigh`, with codes from 0.
template <int kHigh>
struct OddNumbers {
  JAXGGML_FN static Floats nearest(Floats x) {
    return 2 * nearest_integer((x - 1) / 2, 0, kHigh / 2) + 1;
  }
  JAXGGML_FN static Ints code(Floats level) { return to_ints(level) >> 1; }
};

// −1 and 1.
struct Signs : ScalarLevels<Signs> {
  JAXGGML_FN static Floats nearest(Floats x) { return with_sign_of(x, all(1)); }
  JAXGGML_FN static Ints code(Floats level) { return (level > 0) & 1; }
};

struct E2M1Levels : ScalarLevels<E2M1Levels> {
  JAXGGML_FN static Floats nearest(Floats x) { return kE2M1.nearest(x); }
  JAXGGML_FN static Ints code(Floats level) { return kE2M1.code(level) | ((level < 0) & 8); }
};

// IQ4's sixteen unevenly spaced values.
struct Iq4Levels : ScalarLevels<Iq4Levels> {
  JAXGGML_FN static Floats nearest(Floats x) {
    Ints level = Ints{} + at(0);
#pragma GCC unroll 15
    for (int i = 1; i < 16; ++i) level += (x > (at(i - 1) + at(i)) / 2.0f) & (at(i) - at(i - 1));
    return to_floats(level);
  }

  JAXGGML_FN static Ints code(Floats level) {
    Ints below = {};
    for (int i = 0; i < 15; ++i) below -= level > float(at(i));
    return below;
  }

 private:
  JAXGGML_FN static int at(int i) { return Table16{{JAXGGML_IQ4_WORDS}}[i]; }
};

}  // namespace jaxggml::inline JAXGGML_TARGET::search
