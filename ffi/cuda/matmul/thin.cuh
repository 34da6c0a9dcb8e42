// The thin kernel, for up to eight tokens, where memory sets the time. It is laid out like the
// matvec: one launch, rows that are read whole, and warps that each wait only for their own copies.
//
// A warp keeps one step's activations in registers, and multiplies that step of one unit after
// another. blockIdx.x picks the slice and the split, and the crews take turns at its rows.
#pragma once

#include "cuda/grid.cuh"
#include "cuda/matmul/mma.cuh"
#include "cuda/matmul/operands.cuh"
#include "cuda/matmul/thin_stream.cuh"
#include "cuda/matmul/thin_sums.cuh"
#include "cuda/matmul/thin_tiles.cuh"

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
  const T* from = static_cast<const T*>(pass.product.x.data) + (in_row ? column : 0);
  const uint32_t input = pass.product.input_of(work.job);
  Values<T, 8> tokens[kThinTokens];
#pragma unroll
  for (uint32_t token = 0; token < kThinTokens; ++token) {
    const uint64_t row = __shfl_sync(~0u, input, token);
    tokens[token] = *reinterpret_cast<const Values<T, 8>*>(from + row * columns);
  }
  start_weights();
  const ChunkPlace place = place_of(own, Operand::kShareValues);
#pragma unroll
  for (uint32_t token = 0; token < kThinTokens; ++token) {
    auto* row =
        reinterpret_cast<uint4*>(scratch + (place.panel * kThinTokens + token) * kPanelBytes);
    const auto word = [&](int i) { return in_row ? tokens[token].bfloat_word(i) : 0; };
    row[swizzle(place.chunk, token)] = {word(0), word(1), word(2), word(3)};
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

// A warp's 16 rows by 8 tokens, over one step.
template <class Operand, int kPanels>
JAXGGML_FN float4 multiply_rows(const StepOfRow& lower_step, const StepOfRow& upper_step,
                                const uint32_t (&x)[kPanels][8]) {
  Operand lower(lower_step), upper(upper_step);
  float sums[4] = {};
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    PanelWeights weights;
    lower.fill(p, /*roomy=*/true, weights.lower);
    upper.fill(p, /*roomy=*/true, weights.upper);
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::mma</*kFp8=*/false>(sums, weights[i].words, x[p] + 2 * i);
  }
  return {sums[0], sums[1], sums[2], sums[3]};
}

// The same in Operand::Hopeful's unit. Only weights of ten million or more take a second try.
template <class Operand, int kPanels>
JAXGGML_FN float4 multiply_unit(const StepOfRow& lower, const StepOfRow& upper,
                                const uint32_t (&x)[kPanels][8]) {
  using Hopeful = Operand::Hopeful;
  float4 sums = multiply_rows<Hopeful>(lower, upper, x);
  if constexpr (!std::is_same_v<Operand, Hopeful>) {
    if (__any_sync(~0u, !isfinite(sums.x + sums.y + sums.z + sums.w))) [[unlikely]] {
      asm volatile("" ::: "memory");  // Reads the blocks again, rather than holding registers.
      const float4 safe = multiply_rows<Operand>(lower, upper, x);
      const auto mend = [](float hoped, float safe) {
        return isfinite(hoped) ? hoped : safe * (Operand::kUnit / Hopeful::kUnit);
      };
      sums = {mend(sums.x, safe.x), mend(sums.y, safe.y), mend(sums.z, safe.z),
              mend(sums.w, safe.w)};
    }
  }
  return sums;
}

JAXGGML_FN uint32_t units_of(const ThinPass& pass, const ThinWork& work) {
  return pass.crews.split(work.end_group + pass.crews.count - 1 - work.first_group).high
         << work.gated;
}

// Where slice `i` starts, of `groups` row groups.
JAXGGML_FN uint32_t slice_start(const ThinPass& pass, uint32_t groups, uint32_t i) {
  const auto [each, spare] = pass.slices.split(groups);
  return i * each + (spare ? pass.slices.split(i * spare).high : 0);
}

// It leaves enough registers for the next kernel to start beside it.
template <class Operand>
__global__ void __maxnreg__(112) thin_pass(const __grid_constant__ ThinPass pass) {
  extern __shared__ __align__(128) uint8_t thin_shared[];
  constexpr int kPanels = Operand::kStepValues / 64;
  const uint32_t warp = ptx::uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  const auto [slice, split] = pass.splits.split(blockIdx.x);
  const auto [crew, in_crew] = pass.crew_warps.split(warp);
  uint8_t* const grid = thin_shared + kThinBarrierBytes;
  uint8_t* const scratches = grid + Operand::kGridBytes;
  uint8_t* const scratch = scratches + warp * kThinScratchBytes;

  if (warp == 0 && pass.copies == ThinCopies::kBoxes) ptx::prefetch_tensor_map(&pass.boxes[0]);
  start_copying_grid<Operand>(grid);
  ThinWork work{.step = split * pass.crew_warps.count + in_crew,
                .group_step = pass.crews.count,
                .gated = pass.gated};
  UnitStream<Operand::kStepBytes> stream(pass, work, warp, crew, thin_shared);
  // Whole units have no zeros past a row's end. The activations do, so any finite weights serve.
  const bool past_the_end = work.step * Operand::kStepValues + lane % 4 * Operand::kShareValues >=
                            pass.product.up.columns;
  const uint32_t quarter = pass.copies == ThinCopies::kUnits && past_the_end ? 0 : lane % 4;
  const ThinTiles tiles(pass, thin_shared);
  const uint32_t groups = ptx::uniform(tiles.count()) * pass.tile_groups.count;
  const uint32_t begin = slice_start(pass, groups, slice),
                 end = slice_start(pass, groups, slice + 1);

  bool scratch_in_use = false;
#pragma unroll 1
  for (uint32_t at = begin; at < end;) {
    const auto [tile_index, first_group] = pass.tile_groups.split(at);
    const uint32_t most_groups = end - at;
    at += pass.tile_groups.count - first_group;
    if (first_group >= pass.row_groups) continue;
    tiles.describe(tile_index, work);
    work.end_group = min(first_group + most_groups, pass.row_groups);
    // The last split may have a warp to spare.
    work.first_group = work.step < pass.steps ? first_group + crew : work.end_group;
    work.units = units_of(pass, work);

    float2 next_scales = Operand::kHasTileScales ? tile_scales_of(pass, work, 0) : float2{};
    visit_float_type(pass.product.x.type, [&]<class T>(T) JAXGGML_INLINE {
      make_panels<Operand, T>(pass, work, scratch, [&]() JAXGGML_INLINE {
        stream.start(0, 1);
        if (scratch_in_use) __syncthreads();  // Others may still be adding the sums in the scratch.
      });
    });
    stream.start(1, pass.slots);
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

    ThinWork first_crew = work;
    first_crew.first_group = first_group;
    const uint32_t lower_place = stream.place_of_row(lane / 4),
                   upper_place = stream.place_of_row(lane / 4 + 8);
    const uint32_t most_units = units_of(pass, first_crew);
#pragma unroll 1
    for (uint32_t first = 0; first < most_units; first += UnitSums::kUnits) {
      if (first > 0) __syncthreads();
      float4* sums = UnitSums::own_place(scratch);
      const uint32_t last = min(first + UnitSums::kUnits, work.units);
#pragma unroll 1
      for (uint32_t unit = first; unit < last; ++unit, sums += 32) {
        const float scales[] = {next_scales.x, next_scales.y};
        if constexpr (Operand::kHasTileScales) next_scales = tile_scales_of(pass, work, unit + 1);
        const uint8_t* slot = stream.wait();
        const auto step_at = [&](uint32_t place) {
          return StepOfRow{slot,
                           place,
                           quarter,
                           pass.product.up.row_bytes % 16 == 0,
                           reinterpret_cast<const uint32_t*>(grid),
                           scales};
        };
        *sums = multiply_unit<Operand>(step_at(lower_place), step_at(upper_place), x);
        stream.release(unit);
      }
      __syncthreads();
      UnitSums::finish(pass, first_crew, split, warp, first,
                       reinterpret_cast<const float*>(scratches), Operand::Hopeful::kUnit);
    }
    scratch_in_use = true;
  }
  tiles.zero_unrouted_rows();
  // With an empty slice, a thread's copies must not outlive it either.
  if constexpr (Operand::kGridBytes > 0) ptx::wait_for_copies<0>();
}

template <class Operand>
ThinKernel thin_kernel() {
  return {.function = reinterpret_cast<const void*>(thin_pass<Operand>),
          .step_values = Operand::kStepValues,
          .step_bytes = Operand::kStepBytes,
          .share_values = Operand::kShareValues,
          .grid_bytes = Operand::kGridBytes};
}

}  // namespace jaxggml::cuda
