// The matmul for up to eight tokens, where memory sets the time. It is laid out like the matvec:
// one launch, rows that are read whole, and warps that each wait only for their own copies.
//
// A warp keeps one step's activations in registers, and multiplies that step of one unit after
// another. blockIdx.x picks the tokens and the split; blockIdx.y and the crew pick the rows.
#pragma once

#include "cuda/grid.cuh"
#include "cuda/matmul/mma.cuh"
#include "cuda/matmul/operands.cuh"
#include "cuda/matmul/thin.h"

namespace jaxggml::cuda {

// What a warp works on.
struct ThinWork : TokenTiles::Tile {
  uint32_t token_tile, split, step;
  uint32_t first_group, group_step;
  uint32_t gated;

  JAXGGML_FN uint32_t group_of(uint32_t unit) const {
    return first_group + (unit >> gated) * group_step;
  }
};

// Streams a warp's step of each unit through a ring of its own. As in loaders.cuh, a row keeps its
// misalignment, and has zeros past its end.
template <int kStepBytes>
class UnitStream {
 public:
  JAXGGML_FN UnitStream(const ThinPass& pass, const ThinWork& work, uint32_t warp, uint8_t* shared)
      : pass_(pass),
        work_(work),
        slots_(shared + pass.slots_offset + warp * pass.slots * pass.slot_bytes),
        barriers_(ptx::shared_address(shared) + warp * kThinMostSlots * 8) {}

  JAXGGML_FN void start() const {
#pragma unroll 1
    for (uint32_t slot = 0; slot < pass_.slots; ++slot) {
      if (ptx::elect_one()) {
        ptx::init_barrier(barriers_ + 8 * slot, pass_.box_copies ? 1 : 32);
        ptx::publish_barriers();
      }
      __syncwarp();
      fetch(slot, slot);
    }
  }

  // Where a row lies in a slot. Units start 16 rows apart, so they are all aligned alike.
  JAXGGML_FN uint32_t place_of_row(uint32_t row) const {
    const Stack& up = pass_.product.up;
    return row * pass_.row_pitch + ((work_.matrix * up.rows + row) * up.row_bytes + done()) % 16;
  }

  JAXGGML_FN const uint8_t* wait() const {
    ptx::wait_for_barrier(barriers_ + 8 * oldest_, lap_);
    return slots_ + oldest_ * pass_.slot_bytes;
  }

  // Gives the slot of `unit`, the oldest, to a later one.
  JAXGGML_FN void release(uint32_t unit) {
    __syncwarp();
    fetch(unit + pass_.slots, oldest_);
    if (++oldest_ == pass_.slots) oldest_ = 0, lap_ ^= 1;
  }

 private:
  JAXGGML_FN uint32_t done() const { return work_.step * kStepBytes; }

  JAXGGML_FN void fetch(uint32_t unit, uint32_t slot) const {
    const Stack& up = pass_.product.up;
    const uint32_t first_row = work_.group_of(unit) * kUnitRows, gate = unit & work_.gated;
    const uint32_t to = ptx::shared_address(slots_) + slot * pass_.slot_bytes;
    const uint32_t barrier = barriers_ + 8 * slot;
    if (first_row >= up.rows) return;
    if (ptx::kHasBulkCopy && pass_.box_copies) {
      if (!ptx::elect_one()) return;
      ptx::expect_bytes(barrier, kUnitRows * pass_.row_pitch);
      ptx::box_copy(to, &pass_.boxes[gate], work_.matrix * up.rows + first_row, done() / 16 * 4, barrier,
                    ptx::cache_policy(/*read_once=*/true));
      return;
    }
    // Four lanes share a row, and its neighbour eight rows on.
    const uint8_t* first = (gate ? pass_.product.gate : up).row(work_.matrix, first_row) + done();
#pragma unroll 1
    for (uint32_t row = threadIdx.x % 32 / 4; row < min(kUnitRows, up.rows - first_row); row += 8) {
      const uint8_t* start = first + uint64_t{row} * uint32_t(up.row_bytes);
      const int misalignment = reinterpret_cast<uintptr_t>(start) % 16;
      const int left = up.row_bytes - done() + misalignment;
#pragma unroll
      for (int i = 0; i < kStepBytes + 15; i += 4 * 16) {
        const int at = i + threadIdx.x % 4 * 16;
        if (at >= 16 * pass_.row_chunks) break;
        ptx::copy_16(to + row * pass_.row_pitch + at, start - misalignment + at, max(0, min(16, left - at)));
      }
    }
    ptx::arrive_after_copies(barrier);
  }

  const ThinPass& pass_;
  const ThinWork& work_;
  uint8_t* const slots_;
  const uint32_t barriers_;
  uint32_t oldest_ = 0, lap_ = 0;
};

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
    tokens[token] = *reinterpret_cast<const Eight<T>*>(from + min(token, work.tokens - 1) * columns);
  }
  start_weights();
  const ChunkPlace place = place_of(own, Operand::kShareValues);
#pragma unroll
  for (uint32_t token = 0; token < kThinTokens; ++token) {
    auto* row = reinterpret_cast<uint4*>(scratch + (place.panel * kThinTokens + token) * kPanelBytes);
    row[swizzle(place.chunk, token)] = in_row ? tokens[token].as_bfloats() : uint4{};
  }
}

// The sums of a batch of units, which each warp leaves in its scratch for the thread block to add.
class UnitSums {
  static constexpr int kUnitFloats = kUnitRows * kThinTokens;

 public:
  static constexpr int kUnits = kThinScratchBytes / sizeof(float) / kUnitFloats;

  JAXGGML_FN static void put(uint8_t* scratch, uint32_t unit, const float (&sums)[4]) {
    const uint32_t row = threadIdx.x % 32 / 4, token = threadIdx.x % 4 * 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      reinterpret_cast<float*>(scratch)[index(unit, row + i / 2 * 8, token + i % 2)] = sums[i];
    }
  }

  // A warp takes one pair of tokens of one set of 16 rows at a time.
  template <class Operand>
  JAXGGML_FN static void finish(const ThinPass& pass, ThinWork work, uint32_t warp, uint32_t first_unit,
                                const uint8_t* scratches) {
    const Product& product = pass.product;
    const uint32_t rows = product.up.rows, in_unit = threadIdx.x % kUnitRows;
    const uint32_t steps = min(pass.crew_warps.count, pass.steps - work.split * pass.crew_warps.count);
    const uint32_t pairs_log2 = (work.tokens > 2) + (work.tokens > 4);
#pragma unroll 1
    for (uint32_t task = warp;; task += blockDim.x / 32) {
      const uint32_t all_units = task >> pairs_log2 << work.gated;
      const uint32_t crew = all_units / kUnits, unit = all_units % kUnits;
      if (crew >= pass.crews) break;
      const uint32_t token = 2 * (task & ((1 << pairs_log2) - 1)) + threadIdx.x % 32 / kUnitRows;
      work.first_group = blockIdx.y + gridDim.y * crew;
      const uint32_t row = work.group_of(first_unit + unit) * kUnitRows + in_unit;
      if (row >= rows || token >= work.tokens) continue;

      const float* from = reinterpret_cast<const float*>(scratches + crew * pass.crew_warps.count * kThinScratchBytes) +
                          index(unit, in_unit, token);
      const auto total = [&](const float* from) {
        float sum = 0;
#pragma unroll 4
        for (uint32_t step = 0; step < steps; ++step) sum += from[step * kUnits * kUnitFloats];
        return Operand::kUnit * sum;
      };
      if (pass.sums[0].data) {
        const uint64_t at = work.split * pass.sums[0].split_floats + uint64_t{work.token_tile * kThinTokens + token} * rows + row;
#pragma unroll 1
        for (uint32_t i = 0; i <= work.gated; ++i) pass.sums[i].data[at] = total(from + i * kUnitFloats);
      } else {
        const RowTerms up = product.up.terms(work.matrix, row);
        float result = up(total(from));
        if (work.gated) result = product.glu(product.gate.terms(work.matrix, row)(total(from + kUnitFloats)), result);
        product.out.store(uint64_t{work.first_job + token} * rows + row, result);
      }
    }
  }

 private:
  // Free of bank conflicts for both `put` and `finish`.
  JAXGGML_FN static uint32_t index(uint32_t unit, uint32_t row, uint32_t token) {
    return unit % kUnits * kUnitFloats + ((token * kUnitRows + row) ^ token / 2 * 8);
  }
};

// A unit's tile scales for one step.
JAXGGML_FN float2 tile_scales_of(const ThinPass& pass, const ThinWork& work, uint32_t unit) {
  const Stack& stack = unit & work.gated ? pass.product.gate : pass.product.up;
  const float* tiles =
      stack.scale.tiles_of_row(work.matrix, min(work.group_of(unit), pass.row_groups - 1) * kUnitRows);
  const uint32_t last = stack.scale.columns - 1;
  return tiles ? float2{tiles[min(2 * work.step, last)], tiles[min(2 * work.step + 1, last)]} : float2{1, 1};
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
  const ThinWork work{pass.tiles[token_tile], token_tile, split, step, step < pass.steps ? blockIdx.y + gridDim.y * crew : pass.row_groups,
                      gridDim.y * pass.crews, pass.gated};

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
  for (int p = 0; p < kPanels; ++p) read_eight_tokens(scratch + p * kThinTokens * kPanelBytes, x[p]);
  __syncwarp();

  const uint32_t lower_place = stream.place_of_row(lane / 4), upper_place = stream.place_of_row(lane / 4 + 8);
#pragma unroll 1
  for (uint32_t first = 0; blockIdx.y + (first >> work.gated) * work.group_step < pass.row_groups;
       first += UnitSums::kUnits) {
    if (first > 0) __syncthreads();
#pragma unroll 1
    for (uint32_t unit = first; unit < first + UnitSums::kUnits && work.group_of(unit) < pass.row_groups; ++unit) {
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
    UnitSums::finish<Operand>(pass, work, warp, first, scratches);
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
