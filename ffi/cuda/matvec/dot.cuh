// What the matvec's dot products have in common. A `Dot` has
//
//   static void multiply(LaneSpan, StagedTokens, auto release, float* sums);
//
// which adds to a sum for each token, and calls `release` once it has read the span from the slot.
#pragma once

#include "cuda/loaded_blocks.cuh"
#include "cuda/matvec/stager.cuh"
#include "cuda/registers.cuh"

namespace jaxggml::cuda {

struct LaneSpan {
  const uint8_t* bytes;
  uint32_t row_bytes;
  uint32_t index;    // Within the pass's columns.
  uint32_t columns;  // From its first to the row's end. What follows that may be anything.
  Grid grid;
  float tile_scale;  // Only FP8 has these.
};

struct StagedTokens {
  const uint8_t* first;
  uint32_t pitch;
};

// Calls `visit(i, run)` for each run of a span of blocks. It takes the blocks into registers, part
// by part, where every offset is known at compile time. Past the row's end, a run's values are
// zeros.
template <Blocked F, int kLeastParts = 1>
JAXGGML_FN void for_each_run(const LaneSpan& span, auto release, auto visit) {
  constexpr int kParts = std::max(kSpanParts<F>, kLeastParts),
                kRuns = kSpanValues / kRunValues / kParts;
  constexpr int kLoadedRuns = kSpanValues / kRunValues / kSpanParts<F>;
  using Blocks = SpanPart<F>;
#pragma unroll
  for (int part = 0; part < kParts; ++part) {
    const Blocks blocks(span.bytes + part * kRuns / kLoadedRuns * Blocks::kBytes, span.grid,
                        Blocks::are_aligned(span.row_bytes));
    if (part == kParts - 1) release();
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const uint32_t number = part * kRuns + i, first_column = number / F::kRuns * F::kValues;
      Run run = blocks.run(number % kLoadedRuns);
      if (first_column > 0 && first_column >= span.columns)
        run.scale[0] = run.scale[1] = run.min[0] = run.min[1] = 0;
      visit(number, run);
    }
  }
}

}  // namespace jaxggml::cuda
