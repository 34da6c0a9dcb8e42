// The small-batch matmul kernel, for tiles of up to eight tokens, where memory sets the time. Like
// the matvec, it is one launch that reads whole rows, and each warp waits only for its own copies.
//
// A warp keeps one step's activations in registers, and multiplies that step of one unit after
// another. blockIdx.x picks the slice and the split, and the thread groups take turns at its rows.
#pragma once

#include "cuda/grid.cuh"
#include "cuda/matmul/mma.cuh"
#include "cuda/matmul/operands.cuh"
#include "cuda/matmul/small_batch/experts.cuh"
#include "cuda/matmul/small_batch/stream.cuh"
#include "cuda/matmul/small_batch/sums.cuh"

namespace jaxggml::cuda {

// Makes the panels of a warp's step in its scratch. A lane takes eight columns of each token.
// Loads that are issued after the weights' wait microseconds behind them, so `start_weights` is
// called once these are under way.
template <class Operand, class T>
JAXGGML_FN void make_panels(const SmallBatchPass& pass, const SmallBatchWork& work,
                            uint8_t* scratch, auto start_weights) {
  const uint32_t columns = pass.product.up.columns, own = threadIdx.x % 32 * 8;
  const uint32_t column = work.step * Operand::kStepValues + own;
  const bool in_row = own < Operand::kStepValues && column < columns;
  const T* from = static_cast<const T*>(pass.product.x.data) + (in_row ? column : 0);
  const uint32_t input = pass.product.input_of(work.job);
  Values<T, 8> tokens[kSmallBatchTokens];
#pragma unroll
  for (uint32_t token = 0; token < kSmallBatchTokens; ++token) {
    const uint64_t row = __shfl_sync(~0u, input, token);
    tokens[token] = *reinterpret_cast<const Values<T, 8>*>(from + row * columns);
  }
  start_weights();
  const ChunkPlace place = place_of(own, Operand::kFragmentValues);
#pragma unroll
  for (uint32_t token = 0; token < kSmallBatchTokens; ++token) {
    auto* row =
        reinterpret_cast<uint4*>(scratch + (place.panel * kSmallBatchTokens + token) * kPanelBytes);
    const auto word = [&](int i) { return in_row ? tokens[token].bfloat_word(i) : 0; };
    row[swizzle(place.chunk, token)] = {word(0), word(1), word(2), word(3)};
  }
}

// A unit's tile scales for one step.
JAXGGML_FN float2 tile_scales_of(const SmallBatchPass& pass, const SmallBatchWork& work,
                                 uint32_t unit) {
  const Stack& stack = unit & work.gated ? pass.product.gate : pass.product.up;
  const float* tiles = stack.scale.tiles_of_row(
      work.matrix, min(work.group_of(unit), pass.row_groups - 1) * kUnitRows);
  const uint32_t last = stack.scale.columns - 1;
  return tiles ? float2{tiles[min(2 * work.step, last)], tiles[min(2 * work.step + 1, last)]}
               : float2{1, 1};
}

// A warp's 16 rows by 8 tokens, over one step.
template <class Operand, bool kLargeScales, int kPanels>
JAXGGML_FN float4 multiply_rows(const StepOfRow& lower_step, const StepOfRow& upper_step,
                                const uint32_t (&x)[kPanels][8]) {
  Operand lower(lower_step), upper(upper_step);
  float sums[4] = {};
#pragma unroll
  for (int p = 0; p < kPanels; ++p) {
    const PanelWeights weights = decode_panel<kLargeScales>(lower, upper, p, /*roomy=*/true);
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::mma<Factors::kBfloat>(sums, weights[i].words, x[p] + 2 * i);
  }
  return {sums[0], sums[1], sums[2], sums[3]};
}

// Large scales are rare enough to wait until they show in the sums.
template <class Operand, int kPanels>
JAXGGML_FN float4 multiply_unit(const StepOfRow& lower, const StepOfRow& upper,
                                const uint32_t (&x)[kPanels][8]) {
  const float4 sums = multiply_rows<Operand, false>(lower, upper, x);
  if constexpr (HasLargeScales<Operand>) {
    if (__any_sync(~0u, !isfinite(sums.x + sums.y + sums.z + sums.w))) [[unlikely]] {
      asm volatile("" ::: "memory");  // Reads the blocks again, rather than holding registers.
      return multiply_rows<Operand, true>(lower, upper, x);
    }
  }
  return sums;
}

template <class Operand>
class SmallBatchWarp {
  static constexpr int kPanels = Operand::kStepValues / 64;

 public:
  JAXGGML_FN SmallBatchWarp(const SmallBatchPass& pass, uint32_t split, uint8_t* shared)
      : pass_(pass),
        split_(split),
        warp_(ptx::uniform(threadIdx.x / 32)),
        thread_group_(pass.thread_group_warps.divmod(warp_).quotient),
        grid_(shared + kSmallBatchBarrierBytes),
        work_{{},
              (split - thread_group_) * pass.thread_group_warps.count + warp_,
              pass.group_step.count,
              0,
              pass.gated},
        stream_(pass, warp_, thread_group_, work_.step, shared) {}

  // `again` says whether it has run before.
  JAXGGML_FN void run(const SmallBatchRange& range, bool again) {
    static_cast<SmallBatchRange&>(work_) = range;
    const SmallBatchWork first_thread_group = work_;
    work_.first_group += thread_group_ * pass_.thread_group_step;
    // The last split may have a warp to spare.
    work_.units = work_.step < pass_.steps ? units_of(work_) : 0;
    if constexpr (Operand::kHasTileScales) next_scales_ = tile_scales_of(pass_, work_, 0);
    uint32_t x[kPanels][8];
    start(x, again);

    const uint32_t most_units = units_of(first_thread_group), batch = 1 << pass_.batch_log2;
#pragma unroll 1
    for (uint32_t first = 0; first < most_units; first += batch) {
      if (first > 0) __syncthreads();
      multiply(x, first, min(first + batch, work_.units));
      __syncthreads();
      UnitSums::finish(pass_, first_thread_group, split_, warp_, first,
                       reinterpret_cast<const float*>(scratch_of(0)), Operand::kUnit);
    }
  }

 private:
  JAXGGML_FN uint8_t* scratch_of(uint32_t warp) const {
    return grid_ + Operand::kGridBytes + warp * pass_.scratch_bytes;
  }

  JAXGGML_FN uint32_t units_of(const SmallBatchWork& work) const {
    const uint32_t past = work.end_group + work.group_step - 1 - work.first_group;
    return pass_.group_step.divmod(past).quotient << work.gated;
  }

  // Requests the first weights, and brings the activations to `x`.
  JAXGGML_FN void start(uint32_t (&x)[kPanels][8], bool again) {
    const uint32_t ahead = pass_.start == Start::kReadAhead ? pass_.slots : 0;
    if (ahead) {
      stream_.start(work_, 0, ahead);
      ptx::let_next_kernel_start();
      ptx::wait_for_previous_kernel();
    }
    visit_float_type(pass_.product.x.type, [&]<class T>(T) JAXGGML_INLINE {
      make_panels<Operand, T>(pass_, work_, scratch_of(warp_), [&]() JAXGGML_INLINE {
        stream_.start(work_, ahead, 1);
        if (again) __syncthreads();  // Others may still be adding the sums in the scratch.
      });
    });
    stream_.start(work_, max(ahead, 1), pass_.slots);
    ptx::let_next_kernel_start();

    if constexpr (Operand::kGridBytes > 0) {
      ptx::wait_for_copies<0>();
      __syncthreads();
    }
    __syncwarp();
#pragma unroll
    for (int p = 0; p < kPanels; ++p) {
      read_eight_tokens(scratch_of(warp_) + p * kSmallBatchTokens * kPanelBytes, x[p]);
    }
    __syncwarp();
  }

  // Leaves the sums of units `first` to `end` in the scratch.
  JAXGGML_FN void multiply(const uint32_t (&x)[kPanels][8], uint32_t first, uint32_t end) {
    const Stack& up = pass_.product.up;
    const uint32_t lane = threadIdx.x % 32;
    // Whole units have no zeros past a row's end. The activations do, so any finite weights serve.
    const bool past_the_end =
        work_.step * Operand::kStepValues + lane % 4 * Operand::kFragmentValues >= up.columns;
    const uint32_t quarter =
        pass_.copies == SmallBatchCopies::kUnits && past_the_end ? 0 : lane % 4;
    const uint32_t lower = stream_.place_of_row(work_, lane / 4),
                   upper = stream_.place_of_row(work_, lane / 4 + 8);
    const auto* grid = reinterpret_cast<const uint32_t*>(grid_);
    float4* sums = UnitSums::own_place(scratch_of(warp_));
#pragma unroll 1
    for (uint32_t unit = first; unit < end; ++unit, sums += 32) {
      const float scales[] = {next_scales_.x, next_scales_.y};
      if constexpr (Operand::kHasTileScales) next_scales_ = tile_scales_of(pass_, work_, unit + 1);
      const uint8_t* slot = stream_.wait();
      const auto step_at = [&](uint32_t place) {
        return StepOfRow{slot, place, quarter, up.row_bytes % 16 == 0, grid, scales};
      };
      *sums = multiply_unit<Operand>(step_at(lower), step_at(upper), x);
      stream_.release(work_, unit);
    }
  }

  const SmallBatchPass& pass_;
  const uint32_t split_, warp_, thread_group_;
  uint8_t* const grid_;
  SmallBatchWork work_;
  UnitStream<Operand::kStepBytes> stream_;
  float2 next_scales_{};
};

// Without ids a slice is one range, and knowing that saves a fifth of the registers.
template <class Operand, bool kRouted>
__global__ void __launch_bounds__(32 * kSmallBatchMostWarps, 1)
    small_batch_pass(const __grid_constant__ SmallBatchPass pass) {
  extern __shared__ __align__(128) uint8_t small_batch_shared[];
  if (threadIdx.x < 32 && pass.copies == SmallBatchCopies::kBoxes)
    ptx::prefetch_tensor_map(&pass.boxes[0]);
  start_copying_grid<Operand>(small_batch_shared + kSmallBatchBarrierBytes);
  const auto [slice, split] = pass.splits.divmod(blockIdx.x);
  SmallBatchWarp<Operand> warp(pass, split, small_batch_shared);
  if (pass.start == Start::kEarly) ptx::wait_for_previous_kernel();

  if constexpr (kRouted) {
    const ExpertTiles tiles(pass, small_batch_shared);
    tiles.for_each_range(slice, [&](const SmallBatchRange& range, bool again)
                                    JAXGGML_INLINE { warp.run(range, again); });
    tiles.zero_unrouted_rows();
    // The slice may have been empty, and a thread's copies must not outlive it.
    if constexpr (Operand::kGridBytes > 0) ptx::wait_for_copies<0>();
  } else {
    const auto [tile_index, first_group] = pass.slices.divmod(slice);
    const TokenTile tile = pass.tiles.in_order(tile_index);
    const uint32_t token = threadIdx.x % kSmallBatchTokens;
    warp.run({.matrix = tile.matrix,
              .tokens = tile.tokens,
              .job = tile.first_job + min(token, tile.tokens - 1),
              .sums_row = tile.first_slot + token,
              .first_group = first_group,
              .end_group = pass.row_groups},
             /*again=*/false);
  }
}

template <class Operand>
SmallBatchKernel small_batch_kernel() {
  return {.function = reinterpret_cast<const void*>(small_batch_pass<Operand, false>),
          .routed_function = reinterpret_cast<const void*>(small_batch_pass<Operand, true>),
          .step_values = Operand::kStepValues,
          .step_bytes = Operand::kStepBytes,
          .fragment_values = Operand::kFragmentValues,
          .grid_bytes = Operand::kGridBytes};
}

}  // namespace jaxggml::cuda
