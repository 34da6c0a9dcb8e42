// Fits value = scale · code − min, either once for a block, or for each of its groups with scales
// and mins that are themselves quantized.
#pragma once

#include "search/scales.h"

namespace jaxggml::inline JAXGGML_TARGET::search {

struct Line {
  Floats scale, min;
};

// Weighted least squares for the changes of a line that make up for its misses. A value moves by
// `a` for each unit of the scale, and by −`b` for each unit of the min.
struct Regression {
  Floats aa = {}, ab = {}, bb = {}, a_miss = {}, b_miss = {}, error = {};

  JAXGGML_FN Floats error_after(Line change) const {
    const auto [s, m] = change;
    return error + s * (s * aa - 2 * (a_miss + m * ab)) + m * (m * bb + 2 * b_miss);
  }

  JAXGGML_FN Floats best_scale_change(Floats min_change) const {
    return ratio_or_zero(a_miss + min_change * ab, aa);
  }

  // Where the codes are all but equal, any min would do, so it stays.
  JAXGGML_FN Floats best_min_change() const {
    const Floats determinant = aa * bb - ab * ab;
    const Floats change = (ab * a_miss - aa * b_miss) / determinant;
    return determinant > 0x1p-16f * aa * bb ? change : Floats{};
  }
};

// Rounds to the codes from 0 to `kTop`, and writes them unless `codes` is null.
template <int kTop, int N>
JAXGGML_FN Regression round_to_line(Group<N> group, Line line, Ints* codes = nullptr) {
  const Floats inverse = ratio_or_zero(all(1), line.scale);
  Regression sums;
  for (int i = 0; i < N; ++i) {
    const Floats w = group.w[i], height = group.x[i] + line.min;
    const Floats code = nearest_integer(height * inverse, 0, kTop);
    const Floats miss = height - line.scale * code, w_code = w * code, w_miss = w * miss;
    sums.aa += w_code * code, sums.ab += w_code, sums.bb += w;
    sums.a_miss += w_miss * code, sums.b_miss += w_miss, sums.error += w_miss * miss;
    if (codes) codes[i] = to_ints(code);
  }
  return sums;
}

// Tries lines that leave each end of the group outside the codes by each of `overhangs`, in steps,
// and improves each by least squares. The min is at least `least_min`.
template <int kTop, int N>
Line fit_line(Group<N> group, Range overhangs, float least_min) {
  constexpr int kRefits = 2;
  Best<2> best;
  const auto improve = [&](Line line) {
    const Regression sums = round_to_line<kTop>(group, line);
    const Floats min = greater(sums.best_min_change(), least_min - line.min);
    const Floats scale = greater(sums.best_scale_change(min), -line.scale);
    best.offer(sums.error_after({scale, min}), {line.scale + scale, line.min + min});
  };
  const Floats low = lesser(group.lowest(), all(-least_min)), width = group.highest() - low;
  for (int below = 0; below < overhangs.count; ++below) {
    for (int above = 0; above < overhangs.count; ++above) {
      const Floats scale = width / (kTop + overhangs[below] + overhangs[above]);
      improve({scale, -low - overhangs[below] * scale});
    }
  }
  for (int i = 0; i < kRefits; ++i) improve({best.values[0], best.values[1]});
  return {best.values[0], best.values[1]};
}

// value = d · code − min
template <int kTop, int N>
struct OneLine {
  Floats d, min;
  Ints codes[N];

  OneLine(Group<N> block, Range overhangs) {
    const Line line = fit_line<kTop>(block, overhangs, -kHalf.largest);
    d = kHalf.nearest(line.scale), min = kHalf.nearest(line.min);
    round_to_line<kTop>(block, {d, min}, codes);
  }
};

// value = d · scales[group] · code − dmin · mins[group], with multipliers up to `kMost`.
template <int kTop, int kMost, int kGroup>
struct TwoLines {
  static constexpr int kValues = 256, kGroups = kValues / kGroup;

  Floats d, dmin;
  Ints scales[kGroups], mins[kGroups], codes[kValues];

  TwoLines(Group<kValues> block, Range overhangs) {
    Line wanted[kGroups], largest = {};
    for (int i = 0; i < kGroups; ++i) {
      wanted[i] = fit_line<kTop>(block.part<kGroup>(i), overhangs, 0);
      largest = {greater(largest.scale, wanted[i].scale), greater(largest.min, wanted[i].min)};
    }
    const Line step = {nonzero_half(largest.scale / float{kMost}),
                       nonzero_half(largest.min / float{kMost})};

    Regression whole;
    for (int i = 0; i < kGroups; ++i) {
      const Group<kGroup> group = block.part<kGroup>(i);
      const auto [a, b] = choose_multipliers(group, step, wanted[i]);
      scales[i] = to_ints(a), mins[i] = to_ints(b);
      const Regression sums =
          round_to_line<kTop>(group, {step.scale * a, step.min * b}, codes + i * kGroup);
      whole.aa += a * a * sums.aa, whole.ab += a * b * sums.ab, whole.bb += b * b * sums.bb;
      whole.a_miss += a * sums.a_miss, whole.b_miss += b * sums.b_miss;
    }
    dmin = kHalf.nearest(step.min + whole.best_min_change());
    d = kHalf.nearest(step.scale + whole.best_scale_change(dmin - step.min));
    const Ints better = whole.error_after({d - step.scale, dmin - step.min}) < 0;
    d = better ? d : step.scale, dmin = better ? dmin : step.min;
  }

 private:
  static Line choose_multipliers(Group<kGroup> group, Line step, Line wanted) {
    const Line exact = {ratio_or_zero(wanted.scale, step.scale),
                        ratio_or_zero(wanted.min, step.min)};
    constexpr float kNudges[] = {0, -1, 1};
    Best<2> best;
    for (const float scale_nudge : kNudges) {
      for (const float min_nudge : kNudges) {
        const Floats a = nearest_integer(exact.scale + scale_nudge, 0, kMost);
        const Floats b = nearest_integer(exact.min + min_nudge, 0, kMost);
        best.offer(round_to_line<kTop>(group, {step.scale * a, step.min * b}).error, {a, b});
      }
    }
    return {best.values[0], best.values[1]};
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET::search
