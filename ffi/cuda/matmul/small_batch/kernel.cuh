// The small-batch kernel, for tiles of up to 16 tokens, where memory sets the time.
//
// A part's units are numbered by tile, then by split, then by row. Each thread block takes an equal
// range of them, and its warps take turns. Reading the activations costs as much as reading
// weights, so a thread block holds only one split of them, and leaves plain sums for the finish
// kernel.
//
// Only the loop over a task's units depends on the format, so one kernel serves any mix.
#pragma once

#include "cuda/codebook.cuh"
#include "cuda/matmul/small_batch/experts.cuh"
#include "cuda/matmul/small_batch/slot.cuh"
#include "cuda/matmul/small_batch/unit_sums.cuh"

namespace jaxggml::cuda {

template <int kWidth>
class SmallBatchWarp {
 public:
  JAXGGML_FN SmallBatchWarp(const SmallBatchPass& pass, const SmallBatchPart& part, uint8_t* shared)
      : pass_(pass),
        part_(part),
        shared_(shared),
        warp_(ptx::uniform(threadIdx.x / 32)),
        experts_(pass, shared),
        slot_(pass, part, warp_, shared) {}

  // `block` counts within the part.
  JAXGGML_FN void run(uint32_t block) {
    if (part_.codebook.bytes) start_copying_codebook(part_.stack.type, part_.codebook, shared_);
    if (pass_.start == Start::kEarly) ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    const uint32_t tiles = pass_.product.ids ? experts_.group() : pass_.tiles.count;
    const auto [each, spare] =
        part_.blocks.divmod(tiles * part_.splits.count * part_.task_units.count);
    const auto start_of = [&](uint32_t number) {
      return number * each + part_.blocks.divmod(number * spare).quotient;
    };
    const uint32_t first = start_of(block), end = start_of(block + 1);
    uint32_t own = first + warp_;  // The unit in the slot.
    if (own < end) slot_.fetch(unit_of(own));

#pragma unroll 1
    for (uint32_t at = first; at < end;) {
      const auto [number, in_task] = part_.task_units.divmod(at);
      const Task task = task_of(number);
      const uint32_t task_start = at - in_task,
                     task_end = min(task_start + part_.task_units.count, end);
      const uint32_t count =
          own < task_end ? pass_.warps.divmod(task_end - own + pass_.warps.count - 1).quotient : 0;
      const uint32_t next = own + count * pass_.warps.count;
      const Stretch stretch{(own - task_start) * kUnitRows, count, next < end,
                            unit_of(min(next, end - 1))};
      stage(task, /*has_squares=*/in_task == 0, /*again=*/at > first);
      visit_format(part_.stack.type,
                   [&]<class F>(F) JAXGGML_INLINE { multiply<SpanOf<F>>(task, stretch); });
      at = task_end, own = next;
    }
    // There may have been no task, and a thread's copies must not outlive it.
    ptx::wait_for_copies<0>();
    ptx::wait_for_previous_kernel();
  }

 private:
  // A warp's units of one task. It fetches the one after them too, so memory stays busy while the
  // next task is staged.
  struct Stretch {
    uint32_t first_row, count;
    bool has_next;
    Unit next;
  };

  JAXGGML_FN Task task_of(uint32_t number) const {
    const auto [index, split] = part_.splits.divmod(number);
    if (pass_.product.ids) return experts_.task_of(index, split);
    const TokenTile tile = pass_.tiles.in_order(index);
    return {tile.matrix, split, tile.tokens,
            tile.first_job + min(threadIdx.x % kWidth, tile.tokens - 1)};
  }

  JAXGGML_FN Unit unit_of(uint32_t number) const {
    const auto [task, in_task] = part_.task_units.divmod(number);
    const auto [tile, split] = part_.splits.divmod(task);
    const uint32_t matrix =
        pass_.product.ids ? experts_.matrix_of(tile) : pass_.tiles.in_order(tile).matrix;
    return {matrix, split, in_task * kUnitRows};
  }

  // Of the thread blocks that share a task, the one with its first unit writes the squares.
  JAXGGML_FN void stage(const Task& task, bool has_squares, bool again) const {
    const TaskStager<kWidth> stager(pass_.product, part_, task);
    float* const squares =
        part_.squares && has_squares ? part_.squares + task.split * pass_.product.jobs : nullptr;
    ptx::wait_for_previous_kernel();
    stager.run(warp_, shared_ + kStagedOffset, squares, again);
    if (part_.codebook.bytes) ptx::wait_for_copies<0>();
    __syncthreads();
  }

  template <class Span>
  JAXGGML_FN void multiply(const Task& task, const Stretch& stretch) {
    const Stack& stack = part_.stack;
    const uint32_t row = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    const uint32_t column = quarter * Span::kLaneColumns;
    const uint8_t* x = shared_ + kStagedOffset + row * kStagedTokenBytes + staged_offset(column);
    // Past a row's end the activations are zeros, so any finite weights serve.
    const uint32_t own_quarter = slot_.has_zeros() || column < stack.columns ? quarter : 0;
    const uint8_t *lower_row = slot_.row(task.matrix, task.split, row),
                  *upper_row = slot_.row(task.matrix, task.split, row + 8);
    const Grid grid(reinterpret_cast<const uint32_t*>(shared_ + small_batch_grid_offset(kWidth)));
    uint32_t first_row = stretch.first_row;
#pragma unroll 1
    for (uint32_t left = stretch.count; left > 0; --left) {
      const uint32_t next_row = first_row + pass_.warps.count * kUnitRows;
      UnitSums<kWidth, Span> sums(x, Span::kHasTileScales ? tile_scale_of(task, first_row) : 1);
      slot_.wait();
#pragma unroll
      for (int part = 0; part < Span::kParts; ++part) {
        const Span lower(lower_row, own_quarter, part, stack, grid),
            upper(upper_row, own_quarter, part, stack, grid);
        if (part == Span::kParts - 1 && (left > 1 || stretch.has_next))
          slot_.fetch(left > 1 ? Unit{task.matrix, task.split, next_row} : stretch.next);
        sums.add(lower, upper, part);
      }
      store(sums, task, first_row + row);
      first_row = next_row;
    }
  }

  JAXGGML_FN float tile_scale_of(const Task& task, uint32_t row) const {
    const Scale& scale = part_.stack.scale;
    const float* tiles = scale.tiles_of_row(task.matrix, row);
    return tiles ? tiles[min(kLaneRuns * task.split + threadIdx.x % kLaneRuns, scale.columns - 1)]
                 : 1;
  }

  JAXGGML_FN void store(const auto& sums, const Task& task, uint32_t row) const {
    const uint32_t rows = part_.stack.rows;
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i) {
      const uint32_t token = i / 2 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const uint32_t job = __shfl_sync(~0u, task.job, token);
      float* to = part_.sums + ((task.split * pass_.product.jobs + job) * rows + row);
#pragma unroll
      for (int upper = 0; upper < 2; ++upper) {
        if (token < task.tokens && row + 8 * upper < rows)
          to[8 * upper] = sums[i / 2 * 4 + 2 * upper + i % 2];
      }
    }
  }

  const SmallBatchPass& pass_;
  const SmallBatchPart& part_;
  uint8_t* const shared_;
  const uint32_t warp_;
  const ExpertTiles<kWidth> experts_;
  UnitSlot slot_;
};

template <int kWidth>
__global__ void __maxnreg__(kSmallBatchRegisters)
    small_batch_pass(const __grid_constant__ SmallBatchPass pass) {
  extern __shared__ __align__(128) uint8_t small_batch_shared[];
  const uint32_t index = part_of(pass.first_blocks, blockIdx.x);
  SmallBatchWarp<kWidth>(pass, pass.parts[index], small_batch_shared)
      .run(blockIdx.x - pass.first_blocks[index]);
}

}  // namespace jaxggml::cuda
