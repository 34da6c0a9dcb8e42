// The merge kernel: combines the partials of sequences that were split among several block groups.
#include "cuda/attention/partials.cuh"
#include "cuda/launch.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kWarps = 4;
constexpr uint32_t kResident = 6;  // Thread blocks on a multiprocessor.
// With so few parts, all lanes of a warp take the same ones, and so cover more columns.
constexpr uint32_t kFewParts = 8;

// The warps take some columns of one row of one head at a time.
template <class WarpMerge>
JAXGGML_FN void merge_rows(const AttentionPass& pass, uint32_t sequence,
                           SequencePool::BlockGroups block_groups) {
  const uint32_t row_tasks = ceil_div(pass.value_columns, WarpMerge::kColumns);
  const uint32_t tasks =
      pass.rows_of(pass.window_of(sequence)) * pass.round.heads.count * row_tasks;
  const uint32_t slot_floats = partial_at(pass, 0, 1, 0, 0) - partial_at(pass, 0, 0, 0, 0);
#pragma unroll 1
  for (uint32_t task = blockIdx.x * kWarps + threadIdx.x / 32; task < tasks;
       task += gridDim.x * kWarps) {
    const auto [row, in_round] = pass.round.heads.divmod(task / row_tasks);
    const uint32_t head = pass.round.first_head + in_round;
    const Query query = pass.query_at(sequence, head, row);
    const float* first =
        partial_at(pass, blockIdx.z, slot_of(block_groups.first, false), head, row);
    const auto part = [&](uint32_t i) { return first + slot_of(i, i == 0) * slot_floats; };
    ptx::wait_for_previous_kernel();
    WarpMerge(block_groups.count, task % row_tasks * WarpMerge::kColumns, part)
        .store_result(pass, query);
  }
}

JAXGGML_FN void merge_sequence(const AttentionPass& pass) {
  const SequencePool pool(pass, blockIdx.z);
  if (pool.is_empty()) return;
  const bool by_block_group = gridDim.y < pass.pool_sequences;
  const uint32_t sequence = by_block_group
                                ? pool.last_sequence_of(blockIdx.y)
                                : pass.round.first_sequence + blockIdx.z * gridDim.y + blockIdx.y;
  if (!pool.has(sequence)) return;
  const auto block_groups = pool.block_groups_of(sequence);
  if (block_groups.count == 1 || (by_block_group && block_groups.first != blockIdx.y)) return;
  if (block_groups.count <= kFewParts && pass.value_columns % Merge<1>::kColumns == 0) {
    merge_rows<Merge<1>>(pass, sequence, block_groups);
  } else {
    merge_rows<Merge<128 / kMergeColumns>>(pass, sequence, block_groups);
  }
}

// blockIdx.z is the pool, and y one of its sequences or, if it has fewer block groups than those,
// the block group that starts one.
__global__ void __launch_bounds__(32 * kWarps, 1)
    merge(const __grid_constant__ AttentionPass pass) {
  ptx::let_next_kernel_start();
  merge_sequence(pass);
  // Without a wait, the next kernel could start before the previous one has ended.
  ptx::wait_for_previous_kernel();
}

}  // namespace

void merge_partials(const AttentionPass& pass, const Card& card, cudaStream_t stream) {
  const uint32_t tasks =
      pass.round.heads.count * pass.rows * ceil_div(pass.value_columns, kMergeColumns);
  dim3 grid(1, std::min(pass.pool_sequences, pass.block_groups.count),
            (pass.round.end_sequence - pass.round.first_sequence) / pass.pool_sequences);
  // Each thread block first goes through all of its pool's lengths, so one wave of them is best.
  grid.x =
      std::clamp(kResident * card.multiprocessors / (grid.y * grid.z), 1u, ceil_div(tasks, kWarps));
  const bool early = card.path == Path::kHopper;
  const auto* kernel = reinterpret_cast<const void*>(merge);
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = grid, .threads = 32 * kWarps, .early = early}, stream, pass);
}

}  // namespace jaxggml::cuda
