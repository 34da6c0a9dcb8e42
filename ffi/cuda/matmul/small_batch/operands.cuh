// One lane's share of one row of a unit, in registers. A large share comes in two parts.
//
// A matrix instruction spreads each row over four lanes, two values here and two there. But a sum
// may take its columns in any order, so each lane gives consecutive ones, a run at a time, and
// reads the activations of the same columns.
#pragma once

#include "cuda/loaded_blocks.cuh"
#include "cuda/matmul/bfloat_run.cuh"
#include "cuda/matmul/small_batch/pass.h"
#include "formats/types/bf16.h"

namespace jaxggml::cuda {

inline constexpr int kLaneRuns = 8;

// Where a token's staged activations have a column of the split.
JAXGGML_FN uint32_t staged_offset(uint32_t column) {
  return column / kSpanValues * kStagedSpanBytes + column % kSpanValues * 2;
}

// A lane has a whole span, so every offset within its blocks is known at compile time.
template <Blocked F>
class BlockSpan {
  using Blocks = SpanPart<F>;

 public:
  static constexpr int kParts = kSpanParts<F>;
  static constexpr int kRunColumns = kRunValues;
  static constexpr int kLaneColumns = kSpanValues;  // From one lane's first to the next one's,
  static constexpr int kRunStep = kRunValues;       // and from one run's to the next.
  static constexpr bool kHasLargeScales = !F::kSmallScales;
  static constexpr bool kHasTileScales = false;
  static constexpr float kUnit = BfloatRun<F>::kUnit;

  JAXGGML_FN BlockSpan(const uint8_t* row, uint32_t quarter, int part, const Stack& stack,
                       Grid grid)
      : blocks_(row + (quarter * kParts + part) * Blocks::kBytes, grid,
                Blocks::are_aligned(stack.row_bytes)) {}

  JAXGGML_FN bool has_large_scales() const {
    float most = 0;
#pragma unroll
    for (int i = 0; i < 2 * kLaneRuns / kParts; ++i) most = fmaxf(most, run(i / 2).excess(i % 2));
    return most > 1;
  }

  template <bool kLargeScales>
  JAXGGML_FN void fill(int i, uint32_t (&words)[kRunColumns / 2]) const {
    const BfloatRun<F> own = run(i);
    own.fill(0, words, kLargeScales), own.fill(1, words + 8, kLargeScales);
#pragma unroll
    for (int j = 0; j < 16 && kLargeScales; ++j)
      words[j] = PairScaler(fmaxf(own.excess(j / 8), 1))(words[j]);
  }

 private:
  JAXGGML_FN BfloatRun<F> run(int i) const { return {blocks_.block_of(i), i % F::kRuns}; }

  Blocks blocks_;
};

// The four lanes take turns at 32 bytes, so for FP8, their runs together are a tile of the scales.
template <class F>
class FloatSpan {
  static constexpr int kRunWords = kFloatSplitBytes / (4 * kLaneRuns) / 4;
  static constexpr int kPerWord = 4 / F::kBytes;

 public:
  static constexpr int kParts = 2;
  static constexpr int kRunColumns = kRunWords * kPerWord;
  static constexpr int kLaneColumns = kRunColumns;
  static constexpr int kRunStep = 4 * kRunColumns;
  static constexpr bool kHasLargeScales = false;
  static constexpr bool kHasTileScales = F::kBytes == 1;
  static constexpr float kUnit = 1;
  static_assert(!kHasTileScales || kRunStep == 1 << kScaleTileLog2);

  JAXGGML_FN FloatSpan(const uint8_t* row, uint32_t quarter, int part, const Stack&, Grid) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      read_shared<16, kRunWords>(row + (4 * (part * kRuns + i) + quarter) * sizeof stored_[i],
                                 stored_[i]);
  }

  template <bool>
  JAXGGML_FN void fill(int i, uint32_t (&words)[kRunColumns / 2]) const {
    const auto value = [&](int j) { return F::value(stored_[i][j / kPerWord], j % kPerWord); };
#pragma unroll
    for (int j = 0; j < kRunColumns / 2; ++j)
      words[j] =
          std::is_same_v<F, BF16> ? stored_[i][j] : bfloat_pair(value(2 * j), value(2 * j + 1));
  }

 private:
  static constexpr int kRuns = kLaneRuns / kParts;

  uint32_t stored_[kRuns][kRunWords];
};

template <class F>
auto span_of() {
  if constexpr (Blocked<F>) {
    return std::type_identity<BlockSpan<F>>{};
  } else {
    return std::type_identity<FloatSpan<F>>{};
  }
}

template <class F>
using SpanOf = typename decltype(span_of<F>())::type;

}  // namespace jaxggml::cuda
