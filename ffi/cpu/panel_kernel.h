// Products with many tokens. A patch of the weights is unpacked into a panel that fits the L1
// cache, with a row to each lane, and then serves every token. Part of kernels.cc.
#pragma once

#include "cpu/dots/dots.h"
#include "cpu/float_math.h"
#include "cpu/spans.h"

namespace jaxggml::cpu::inline JAXGGML_TARGET {

inline constexpr int kPanelRows = kTileRegisters * kDotLanes;
inline constexpr int kPanelColumns = 2 * kSpanValues;
inline constexpr int kPanelRuns = kPanelColumns / kRunValues;

// value = scale · code − offset. A step is four codes.
struct alignas(64) Panel {
  int32_t steps[kPanelColumns / 4][kPanelRows];
  int32_t scales[kPanelColumns / 16][kPanelRows],
      offsets[kPanelColumns / 16][kPanelRows];  // Floats.
};

// All that a panel's multiplication knows of its format, so that formats share the code.
struct PanelKind {
  int group;
  bool is_signed, has_offsets;
  int steps_at_once;
};

template <Blocked F>
constexpr PanelKind panel_kind() {
  // An unsigned code is no wider than the block's bits per value, unless it lies around a zero.
  const int stored = 1 << (8 * F::kBytes - 1) / F::kValues;
  const int largest = F::kSigned ? 128 : stored > 2 * F::kZero ? stored : 2 * F::kZero;
  int steps = F::kGroup / 4;
  while (steps > steps_to_settle(largest)) steps /= 2;
  const bool biased = F::kSigned && kSignedBias;
  return {F::kGroup, F::kSigned && !biased, F::kHasMin || F::kZero || biased, steps};
}

// Rows wait here until there are eight to transpose. Scales and offsets come in eights of groups.
struct Staged {
  Lanes codes[kPanelRuns][8], scales[kPanelRuns / 4][8], offsets[kPanelRuns / 4][8];
};

template <Blocked F>
__attribute__((flatten)) void stage_row(const uint8_t* blocks, int columns, int row,
                                        Staged& staged) {
  constexpr int kParts = kRunValues / F::kGroup, kZero = F::kZero + F::kSigned * kSignedBias;
  const auto stage = [&](int span, const SpanScales& terms, int runs) {
    const auto codes_of = codes_of_span<F>(blocks);
    JAXGGML_UNROLL_RUNS
    for (int run = 0; run < runs; ++run) {
      staged.codes[span * kSpanRuns + run][row] = for_dots<F::kSigned>(codes_of(run));
    }
    for (int i = 0; i < kParts; ++i) {
      const EightFloats offsets = F::kHasMin ? terms.min[i] : float{kZero} * terms.scale[i];
      staged.scales[span * kParts + i][row] = bits_as<Lanes>(terms.scale[i]);
      staged.offsets[span * kParts + i][row] = bits_as<Lanes>(offsets);
    }
  };
  int span = 0;
  for (; span < columns / kSpanValues; ++span, blocks += kSpanBytes<F>) {
    stage(span, scales_of_span<F>(blocks), kSpanRuns);
  }
  if constexpr (F::kValues < kSpanValues) {
    const int runs = unsigned(columns) % kSpanValues / kRunValues;
    if (runs) stage(span, scales_of_runs<F>(blocks, runs), runs);
  }
}

// All that a panel's unpacking knows of its format.
struct PanelSource {
  void (*stage_row)(const uint8_t* blocks, int columns, int row, Staged& staged);
  int span_bytes, group;
};

// Where a panel lies in its band.
struct Patch {
  int row, columns;
  int64_t column;

  // Lanes past the band's end repeat its last row.
  JAXGGML_FN const uint8_t* row_in(const Band& band, int lane) const {
    return band.data + (row + lane < band.rows ? row + lane : band.rows - 1) * band.row_bytes;
  }

  // In bytes. The next patch is further along these rows, or at the start of the next ones.
  JAXGGML_FN int64_t distance_to_next(const Band& band, int64_t offset, int64_t bytes) const {
    return column + columns == band.columns ? kPanelRows * band.row_bytes - offset : bytes;
  }
};

template <int kColumns>
JAXGGML_FN void for_each_patch(const Band& band, auto body) {
  for (int row = 0; row < band.rows; row += kPanelRows) {
    for (int64_t column = 0; column < band.columns; column += kColumns) {
      const int64_t left = band.columns - column;
      body(Patch{row, int(left < kColumns ? left : kColumns), column});
    }
  }
}

// Calls `body(token, register)`.
template <int kTokens>
JAXGGML_FN void for_each_in_tile(auto body) {
  JAXGGML_UNROLL
  for (int t = 0; t < kTokens; ++t) {
    JAXGGML_UNROLL
    for (int r = 0; r < kTileRegisters; ++r) body(t, r);
  }
}

inline void unpack_panel(const Band& band, Patch patch, PanelSource source, Panel& panel) {
  const int bytes = kPanelColumns / kSpanValues * source.span_bytes;
  const int64_t offset = patch.column / kSpanValues * source.span_bytes;
  const int64_t ahead = patch.distance_to_next(band, offset, bytes);
  Staged staged;
  for (int first = 0; first < kPanelRows; first += 8) {
    for (int i = 0; i < 8; ++i) {
      const uint8_t* blocks = patch.row_in(band, first + i) + offset;
      prefetch(blocks + ahead, bytes);
      source.stage_row(blocks, patch.columns, i, staged);
    }
    for (int run = 0; run < patch.columns / kRunValues; ++run) {
      transpose_words(staged.codes[run], &panel.steps[8 * run][first], kPanelRows);
    }
    for (int group = 0; group < patch.columns / source.group; group += 8) {
      transpose_words(staged.scales[group / 8], &panel.scales[group][first], kPanelRows);
      transpose_words(staged.offsets[group / 8], &panel.offsets[group][first], kPanelRows);
    }
  }
}

// Adds the products of a panel with kTokens tokens to their sums.
template <PanelKind kKind, int kTokens>
__attribute__((noinline, flatten)) void multiply_tile(const Panel& panel, Patch patch,
                                                      const RoundedSpan* const* x, BandSums* sums) {
  constexpr int kSteps = kKind.group / 4, kSpanGroups = kSpanValues / kKind.group;
  const auto each = [](auto body) { for_each_in_tile<kTokens>(body); };
  Sums totals[kTokens][kTileRegisters];
  each([&](int t, int r) { totals[t][r] = load<Sums>(&sums[t][patch.row + r * kDotLanes]); });
  for (unsigned group = 0; group < unsigned(patch.columns / kKind.group); ++group) {
    const int64_t span = patch.column / kSpanValues + group / kSpanGroups;
    const int64_t in_span = group % kSpanGroups;
    Dots dots[kTokens][kTileRegisters] = {};
    JAXGGML_UNROLL
    for (int first = 0; first < kSteps; first += kKind.steps_at_once) {
      Dots unsettled[kTokens][kTileRegisters] = {};
      JAXGGML_UNROLL
      for (int step = first; step < first + kKind.steps_at_once; ++step) {
        each([&](int t, int r) {
          unsettled[t][r] = add_dots<kKind.is_signed>(
              unsettled[t][r],
              load<Dots>(&panel.steps[int64_t{group} * kSteps + step][r * kDotLanes]),
              load<int32_t>(x[t][span].codes + in_span * kKind.group + 4 * step));
        });
      }
      each([&](int t, int r) { dots[t][r] = settle(dots[t][r], unsettled[t][r]); });
    }
    each([&](int t, int r) {
      const Sums scale = load<Sums>(&panel.scales[group][r * kDotLanes]) *
                         scales_of<kKind.group>(x[t][span])[in_span];
      totals[t][r] += scale * __builtin_convertvector(dots[t][r], Sums);
      if (!kKind.has_offsets) return;
      totals[t][r] -= load<Sums>(&panel.offsets[group][r * kDotLanes]) *
                      sums_of<kKind.group>(x[t][span])[in_span];
    });
  }
  each([&](int t, int r) {
    memcpy(&sums[t][patch.row + r * kDotLanes], &totals[t][r], sizeof(Sums));
  });
}

template <PanelKind kKind>
__attribute__((noinline)) void multiply_band(const Band& band, PanelSource source,
                                             const RoundedSpan* const* x, int tokens,
                                             BandSums* sums) {
  Panel panel;
  for_each_patch<kPanelColumns>(band, [&](Patch patch) {
    unpack_panel(band, patch, source, panel);
    for_each_band<kTileTokens>(0, tokens, [&]<int kTokens>(int first) {
      multiply_tile<kKind, kTokens>(panel, patch, x + first, sums + first);
    });
  });
}

template <Blocked F>
void multiply_panels(const Band& band, const RoundedSpan* const* x, int tokens, BandSums* sums) {
  multiply_band<panel_kind<F>()>(band, {stage_row<F>, kSpanBytes<F>, F::kGroup}, x, tokens, sums);
}

}  // namespace jaxggml::cpu::inline JAXGGML_TARGET
