// A warp's sums of one unit: 16 rows by kWidth tokens. Lane 4g + t has rows g and g + 8, its lower
// and upper row, and of every 8 tokens the pair from 2t: four sums, the lower row's first.
#pragma once

#include "cuda/matmul/small_batch/operands.cuh"
#include "cuda/mma_ptx.cuh"

namespace jaxggml::cuda {

template <int kWidth, class Span>
class UnitSums {
 public:
  // `x` is at the lane's first activation. For FP8, lane i has the tile scale of run i.
  JAXGGML_FN UnitSums(const uint8_t* x, float tile_scale) : x_(x), tile_scale_(tile_scale) {}

  JAXGGML_FN void add(const Span& lower, const Span& upper, int part) {
    if constexpr (Span::kHasLargeScales) {
      if (__any_sync(~0u, lower.has_large_scales() || upper.has_large_scales())) [[unlikely]]
        return add_runs<true>(lower, upper, part);
    }
    add_runs<false>(lower, upper, part);
  }

  JAXGGML_FN float operator[](int i) const {
    return Span::kHasTileScales ? scaled_[i] : (sums_[0][i] + sums_[1][i]) * Span::kUnit;
  }

 private:
  template <bool kLargeScales>
  JAXGGML_FN void add_runs(const Span& lower, const Span& upper, int part) {
    constexpr int kWords = Span::kRunColumns / 2, kRuns = kLaneRuns / Span::kParts;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      const int run = part * kRuns + i;
      uint32_t below[kWords], above[kWords];
      lower.template fill<kLargeScales>(i, below), upper.template fill<kLargeScales>(i, above);
#pragma unroll
      for (int word = 0; word < kWords; word += 4)
        add_eight_columns(below + word, above + word, run * Span::kRunStep + 2 * word);
      if constexpr (Span::kHasTileScales) scale_sums(__shfl_sync(~0u, tile_scale_, run));
    }
  }

  JAXGGML_FN void add_eight_columns(const uint32_t* below, const uint32_t* above, uint32_t column) {
#pragma unroll
    for (int eight = 0; eight < kWidth / 8; ++eight) {
      uint32_t x[4];
      read_shared<16, 4>(x_ + 8 * eight * kStagedTokenBytes + staged_offset(column), x);
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const uint32_t weights[] = {below[i], above[i], below[i + 1], above[i + 1]};
        ptx::mma<Factors::kBfloat>(sums_[i / 2] + 4 * eight, weights, x + i);
      }
    }
  }

  JAXGGML_FN void scale_sums(float factor) {
#pragma unroll
    for (int i = 0; i < kWidth / 2; ++i) {
      scaled_[i] = fmaf(sums_[0][i] + sums_[1][i], factor, scaled_[i]);
      sums_[0][i] = sums_[1][i] = 0;
    }
  }

  const uint8_t* const x_;
  const float tile_scale_;
  // An instruction waits for the last one on the same sums, so two sets take turns.
  float sums_[2][kWidth / 2] = {};
  float scaled_[kWidth / 2] = {};
};

}  // namespace jaxggml::cuda
