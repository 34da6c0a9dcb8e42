// The thin kernel, for up to eight tokens, where memory sets the time. It is laid out like the
// matvec: one launch, rows that are read whole, and warps that each wait only for their own copies.
//
// A warp keeps one step's activations in registers, and multiplies that step of one unit after
// another. blockIdx.x picks the tokens and the split; blockIdx.y and the crew pick the rows.
#pragma once

#include "cuda/grid.cuh"
#include "cuda/matmul/mma.cuh"
#include "cuda/matmul/operands.cuh"
#include "cuda/matmul/thin_stream.cuh"
#include "cuda/matmul/thin_sums.cuh"

namespace jaxggml::cuda {

// Makes the panels of a warp's step in its scratch. A lane takes eight columns of each token.
// Loads that are issued after the weights' wait microseconds behind them, so `start_weights` is
// called once these are under way.
template <class Operand, class T>
JAXGGML_FN void make_panels(const ThinPass& pass, const ThinWork& work, uint8_t* scratch,
                            auto start_weights) {
  const uint32_t columns = pass.product.up.columns, own = threadIdx.x % 32 * 8;
  const uint32_t column = work.step * Operand::kStepValues + own;
  const bool in_row = own < Operand::kStepValues && column < columns;
  const T* from = static_cast<const T*>(pass.product.x.data) + uint64_t{work.first_job} * columns +
                  (in_row ? column : 0);
  Eight<T> tokens[kThinTokens];
#pragma unroll
  for (uint32_t token = 0; token < kThinTokens; ++token) {
    tokens[token] =
        *reinterpret_cast<const Eight<T>*>(from + min(token, work.tokens - 1) * columns);
  }
  start_weights();
  const ChunkPlace place = place_of(own, Operand::kShareValues);
#pragma unroll
  for (uint32_t token = 0; token < kThinTokens; ++token) {
    auto* row =
        reinterpret_cast<uint4*>(scratch + (place.panel * kThinTokens + token) * kPanelBytes);
    row[swizzle(place.chunk, token)] = in_row ? tokens[token].as_bfloats() : uint4{};
  }
}

// A unit's tile scales for one step.
JAXGGML_FN float2 tile_scales_of(const ThinPass& pass, const ThinWork& work, uint32_t unit) {
  const Stack& stack = unit & work.gated ? pass.product.gate : pass.product.up;
  const float* tiles = stack.scale.tiles_of_row(
      work.matrix, min(work.group_of(unit), pass.row_groups - 1) * kUnitRows);
  const uint32_t last = stack.scale.columns - 1;
  return tiles ? float2{tiles[min(2 * work.step, last)], tiles[min(2 * work.step + 1, last)]}
               : float2{1, 1};
}

template <class Operand>
__global__ void __launch_bounds__(32 * kThinMostWarps, 1)
    thin_pass(const __grid_constant__ ThinPass pass) {
  extern __shared__ __align__(128) uint8_t thin_shared[];
  constexpr int kPanels = Operand::kStepValues / 64;
  const uint32_t warp = ptx::uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  const auto [token_tile, split] = pass.splits.split(blockIdx.x);
  const auto [crew, in_crew] = pass.crew_warps.split(warp);
  const uint32_t step = split * pass.crew_warps.count + in_crew;
  // The last split may have a warp to spare.
  const ThinWork work{pass.tiles[token_tile],
                      token_tile,
                      split,
                      step,
                      step < pass.steps ? blockIdx.y + gridDim.y * crew : pass.row_groups,
                      gridDim.y * pass.crews,
                      pass.gated};

  uint8_t* const grid = thin_shared + kThinBarrierBytes;
  uint8_t* const scratches = grid + Operand::kGridBytes;
  uint8_t* const scratch = scratches + warp * kThinScratchBytes;

  if (warp == 0 && pass.box_copies) ptx::prefetch_tensor_map(&pass.boxes[0]);
  start_copying_grid<Operand>(grid);
  float2 next_scales = Operand::kHasTileScales ? tile_scales_of(pass, work, 0) : float2{};
  UnitStream<Operand::kStepBytes> stream(pass, work, warp, thin_shared);
  visit_float_type(pass.product.x.type, [&]<class T>(T) JAXGGML_INLINE {
    make_panels<Operand, T>(pass, work, scratch, [&]() JAXGGML_INLINE { stream.start(); });
  });
  ptx::let_next_kernel_start();

  if constexpr (Operand::kGridBytes > 0) {
    ptx::wait_for_copies<0>();
    __syncthreads();
  }
  __syncwarp();
  uint32_t x[kPanels][8];
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    read_eight_tokens(scratch + p * kThinTokens * kPanelBytes, x[p]);
  }
  __syncwarp();

  const uint32_t lower_place = stream.place_of_row(lane / 4),
                 upper_place = stream.place_of_row(lane / 4 + 8);
#pragma unroll 1
  for (uint32_t first = 0; blockIdx.y + (first >> work.gated) * work.group_step < pass.row_groups;
       first += UnitSums::kUnits) {
    if (first > 0) __syncthreads();
#pragma unroll 1
    for (uint32_t unit = first;
         unit < first + UnitSums::kUnits && work.group_of(unit) < pass.row_groups; ++unit) {
      const float scales[] = {next_scales.x, next_scales.y};
      if constexpr (Operand::kHasTileScales) next_scales = tile_scales_of(pass, work, unit + 1);
      const uint8_t* slot = stream.wait();
      const auto step_at = [&](uint32_t place) {
        return StepOfRow{slot + place, lane % 4, pass.product.up.row_bytes % 16 == 0,
                         reinterpret_cast<const uint32_t*>(grid), scales};
      };
      Operand lower(step_at(lower_place)), upper(step_at(upper_place));
      float sums[4] = {};
#pragma unroll
      for (int p = 0; p < kPanels; ++p) {
        PanelWeights weights;
        lower.fill(p, /*roomy=*/true, weights.lower);
        upper.fill(p, /*roomy=*/true, weights.upper);
#pragma unroll
        for (int i = 0; i < 4; ++i) ptx::mma</*kFp8=*/false>(sums, weights[i].words, x[p] + 2 * i);
      }
      stream.release(unit);
      UnitSums::put(scratch, unit, sums);
    }
    __syncthreads();
    UnitSums::finish<Operand>(pass, work, warp, first, reinterpret_cast<const float*>(scratches));
  }
}

template <class Operand>
ThinKernel thin_kernel() {
  return {.function = reinterpret_cast<const void*>(thin_pass<Operand>),
          .step_values = Operand::kStepValues,
          .step_bytes = Operand::kStepBytes,
          .grid_bytes = Operand::kGridBytes};
}

}  // namespace jaxggml::cuda
