// What both products of the experts' backward pass share: gathering rows, and multiplying a step.
#pragma once

#include "cuda/experts_backward/pass.h"
#include "cuda/row_chunks.cuh"
#include "cuda/shared.cuh"
#include "cuda/tile_products.cuh"

namespace jaxggml::cuda {

// Four neighbouring threads start to bring kColumns of a job's columns to a row of the tile, as
// bfloat16. Without a job they are zeros, and with kPads, so are those past the row's end.
template <uint32_t kColumns, bool kPads, uint32_t kRows>
JAXGGML_FN void fetch_row(SwizzledTile<kRows> tile, uint32_t row, const JobRows& rows, uint32_t job,
                          uint32_t first_column) {
  const uint32_t own = threadIdx.x % 4, column = first_column + 8 * own;
  const uint64_t source = job == kNoJob ? 0 : rows.row_of(job);
  if (rows.values.type == FloatType::kBF16 && rows.columns % 8 == 0) {
    const auto* from =
        static_cast<const uint16_t*>(rows.values.data) + source * rows.columns + column;
#pragma unroll
    for (uint32_t i = 0; i < kColumns; i += 32) {
      const bool in_row = column + i < rows.columns;
      if (!kPads && !in_row) continue;
      ptx::copy_16(tile.address + tile.offset_of(row, own + i / 8), from + i,
                   in_row && job != kNoJob ? 16 : 0);
    }
    return;
  }
#pragma unroll 1
  for (uint32_t i = 0; i < kColumns && (kPads || column + i < rows.columns); i += 32) {
    const uint4 chunk = as_bfloats(load_chunk<8>(rows.values, source, column + i, rows.columns));
    shared_at<uint4>(tile.address + tile.offset_of(row, own + i / 8)) =
        job == kNoJob ? uint4{} : chunk;
  }
}

// A warp's 16 rows of a tile's sums.
template <bool kWgmma>
struct TileSums {
  float sums[kGradientTile / 2] = {};
  uint32_t left[kGradientStep / 4] = {};

  // Whether this warp, or one that it multiplies with, has any of the first `rows`.
  JAXGGML_FN static bool has_any_of(uint32_t rows) {
    return ptx::uniform(threadIdx.x / (kWgmma ? 128 : 32) * (kWgmma ? 64 : 16) < rows);
  }

  // `load_left(words, i)` reads the warp's part of the step's terms from i on.
  JAXGGML_FN void start(auto load_left, SwizzledTile<kGradientStep> right) {
#pragma unroll
    for (int i = 0; i < kGradientStep; i += 16) {
      uint32_t words[4];
      load_left(words, i);
#pragma unroll
      for (int j = 0; j < 4; ++j) left[i / 4 + j] = words[j];
    }
    TileProducts<kWgmma>::start(sums, left, right);
  }

  // Waits for the product, for all but the latest kLeft groups of copies, and for the other warps.
  template <int kLeft>
  JAXGGML_FN void end_step() {
    TileProducts<kWgmma>::template finish<0>(sums, left);
    ptx::wait_for_copies<kLeft>();
    if constexpr (kWgmma) ptx::fence_bulk_copies();
    __syncthreads();
  }
};

}  // namespace jaxggml::cuda
