// Fits value = scale · level, with either one scale for a block, or a quantized one for each group.
#pragma once

#include "search/levels.h"

namespace jaxggml::inline JAXGGML_TARGET::search {

// `count` evenly spaced numbers.
struct Range {
  float first = 0, last = 0;
  int count = 0;

  JAXGGML_FN float operator[](int i) const {
    return count > 1 ? first + (last - first) * i / (count - 1) : first;
  }
};

// How to look for a scale: try those that take the extent to each level in `reach`, and in
// `mirrored` if the scale may change sign. Then round anew with the best, `refits` times.
struct Effort {
  Range reach, mirrored = {};
  int refits = 0;

  JAXGGML_FN int tries() const { return reach.count + mirrored.count; }
  JAXGGML_FN float level(int i) const {
    return i < reach.count ? reach[i] : mirrored[i - reach.count];
  }
};

struct FreeScale {
  Floats scale;
  Floats norm;  // Missing the scale by e adds at most norm · e² to the error.
};

// Each try settles the levels, and least squares then gives the scale that suits them.
template <class Levels, int N>
FreeScale fit_scale(Group<N> group, const Effort& effort) {
  const Floats unit = ratio_or_zero(all(1), Levels::extent(group));
  Best<2> best;
  for (int i = 0; i < effort.tries() + effort.refits; ++i) {
    const Floats inverse =
        i < effort.tries() ? effort.level(i) * unit : ratio_or_zero(all(1), best.values[0]);
    const Moments moments = Levels::round(group, inverse, nullptr);
    const Floats scale = moments.best_scale();
    best.offer(moments.error(scale), {scale, moments.norm});
  }
  return {best.values[0], best.values[1]};
}

template <class Levels, int N>
JAXGGML_FN Moments round_at(Group<N> group, Floats scale, Ints* codes = nullptr) {
  return Levels::round(group, ratio_or_zero(all(1), scale), codes);
}

// A step too small for a half takes the smallest one, and leaves the rest to its multipliers.
JAXGGML_FN Floats nonzero_half(Floats d) {
  const Floats raised = with_sign_of(d, clamp(magnitude(d), kHalf.smallest(), kHalf.largest));
  return d != 0 ? kHalf.nearest(raised) : Floats{};
}

// value = d · level
template <class Levels, int N>
struct OneScale {
  Floats d;
  Ints codes[N];

  OneScale(Group<N> block, const Effort& effort) {
    d = kHalf.nearest(fit_scale<Levels>(block, effort).scale);
    round_at<Levels>(block, d, codes);
  }
};

// value = d · multiplier[group] · level
template <class Levels, class Multipliers, int kGroup>
struct TwoScales {
  static constexpr int kValues = 256, kGroups = kValues / kGroup;

  Floats d;
  Ints scales[kGroups];  // The multipliers' codes.
  Ints codes[kValues / Levels::kPerCode];

  // `reach` has the multipliers to try for the largest scale, and `nudges` what to add to a
  // group's exact multiplier before rounding it.
  TwoScales(Group<kValues> block, const Effort& effort, Range reach, Range nudges) {
    FreeScale wanted[kGroups];
    for (int i = 0; i < kGroups; ++i) wanted[i] = fit_scale<Levels>(block.part<kGroup>(i), effort);
    const Floats step = choose_step(wanted, reach), inverse = ratio_or_zero(all(1), step);

    Moments whole;
    for (int i = 0; i < kGroups; ++i) {
      const Group<kGroup> group = block.part<kGroup>(i);
      const Floats multiplier = choose_multiplier(group, step, wanted[i].scale * inverse, nudges);
      scales[i] = Multipliers::code(multiplier);
      const auto [cross, norm] =
          round_at<Levels>(group, step * multiplier, codes + i * kGroup / Levels::kPerCode);
      whole.add({multiplier * cross, multiplier * multiplier * norm});
    }
    d = kHalf.nearest(whole.best_scale());
  }

 private:
  static Floats choose_step(const FreeScale (&wanted)[kGroups], Range reach) {
    Floats peak = {};
    for (const FreeScale& free : wanted) {
      peak = magnitude(free.scale) > magnitude(peak) ? free.scale : peak;
    }
    Best<1> best;
    for (int i = 0; i < reach.count; ++i) {
      const Floats step = nonzero_half(peak / reach[i]), inverse = ratio_or_zero(all(1), step);
      Floats error = {};
      for (const auto& [scale, norm] : wanted) {
        const Floats miss = scale - step * Multipliers::nearest(scale * inverse);
        error += norm * miss * miss;
      }
      best.offer(error, {step});
    }
    return best.values[0];
  }

  static Floats choose_multiplier(Group<kGroup> group, Floats step, Floats exact, Range nudges) {
    if (nudges.count == 0) return Multipliers::nearest(exact);
    Best<1> best;
    for (int i = 0; i < nudges.count; ++i) {
      const Floats multiplier = Multipliers::nearest(exact + nudges[i]), scale = step * multiplier;
      best.offer(round_at<Levels>(group, scale).error(scale), {multiplier});
    }
    return best.values[0];
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET::search
