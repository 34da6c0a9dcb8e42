// What both products of the experts' backward pass share: gathering rows, and the loop over steps.
#pragma once

#include "cuda/experts_backward/pass.h"
#include "cuda/row_chunks.cuh"
#include "cuda/shared.cuh"
#include "cuda/tile_products.cuh"

namespace jaxggml::cuda {

// Starts to bring eight of a job's columns to shared memory as bfloat16, or zeros without a job.
JAXGGML_FN void fetch_chunk(uint32_t to, const JobRows& rows, uint32_t job, uint32_t column) {
  const uint64_t row = rows.row_of(job);
  if (job == kNoJob || column >= rows.columns) {
    shared_at<uint4>(to) = {};
  } else if (rows.values.type == FloatType::kBF16 && rows.columns % 8 == 0) {
    ptx::copy_16(to, rows.values.from(row * rows.columns + column).data);
  } else {
    shared_at<uint4>(to) = as_bfloats(load_chunk<8>(rows.values, row, column, rows.columns));
  }
}

// Adds up left · right over the steps, while `fetch(step, left, right)` fills the other half of
// shared memory. `load_left(words, left, i)` reads a warp's part of the step's i-th 16 terms.
template <bool kWgmma>
JAXGGML_FN void sum_steps(float (&sums)[kGradientTile / 2], uint32_t steps, bool has_rows,
                          auto fetch, auto load_left) {
  const auto left_of = [](uint32_t step) {
    return shared_start() + step % 2 * 2 * kGradientOperandBytes;
  };
  uint32_t left[kGradientStep / 4] = {};
#pragma unroll 1
  for (uint32_t next = 0; next <= steps; ++next) {
    if (next > 0 && has_rows) {
#pragma unroll
      for (int i = 0; i < kGradientStep / 16; ++i) {
        uint32_t words[4];
        load_left(words, left_of(next - 1), i);
#pragma unroll
        for (int j = 0; j < 4; ++j) left[4 * i + j] = words[j];
      }
      const SwizzledTile<kGradientStep> right{left_of(next - 1) + kGradientOperandBytes};
      TileProducts<kWgmma>::start(sums, left, right);
    }
    if (next < steps) fetch(next, left_of(next), left_of(next) + kGradientOperandBytes);
    TileProducts<kWgmma>::template finish<0>(sums, left);
    if (next == steps) break;
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
    if constexpr (kWgmma) ptx::fence_bulk_copies();
    __syncthreads();
  }
}

}  // namespace jaxggml::cuda
