// The merge kernel: combines the partials of sequences that were split among several block groups.
#include "cuda/attention/partials.cuh"
#include "cuda/launch.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kWarps = 4;

// blockIdx.z is the pool, and y one of its sequences or, if it has fewer block groups than those,
// the block group that starts one. A warp takes some columns of one row of one head.
__global__ void __launch_bounds__(32 * kWarps, 1)
    merge(const __grid_constant__ AttentionPass pass) {
  ptx::let_next_kernel_start();
  const SequencePool pool(pass, blockIdx.z);
  // Without a wait, the next kernel could start before the previous one has ended.
  if (pool.is_empty()) return ptx::wait_for_previous_kernel();
  const bool by_block_group = gridDim.y < pass.pool_sequences;
  const uint32_t sequence = by_block_group
                                ? pool.last_sequence_of(blockIdx.y)
                                : pass.round.first_sequence + blockIdx.z * gridDim.y + blockIdx.y;
  if (!pool.has(sequence)) return ptx::wait_for_previous_kernel();
  const auto block_groups = pool.block_groups_of(sequence);

  const uint32_t task = blockIdx.x * kWarps + threadIdx.x / 32;
  const uint32_t row_tasks = ceil_div(pass.value_columns, kMergeColumns);
  const auto [row, in_round] = pass.round.heads.divmod(task / row_tasks);
  const uint32_t head = pass.round.first_head + in_round;
  if (block_groups.count == 1 || row >= pass.rows_of(pass.window_of(sequence)) ||
      (by_block_group && block_groups.first != blockIdx.y)) {
    return ptx::wait_for_previous_kernel();
  }
  const float* first = partial_at(pass, blockIdx.z, slot_of(block_groups.first, false), head, row);
  const uint32_t slot_floats =
      partial_at(pass, 0, 1, head, row) - partial_at(pass, 0, 0, head, row);
  const auto part = [&](uint32_t i) { return first + slot_of(i, i == 0) * slot_floats; };
  ptx::wait_for_previous_kernel();
  Merge<128 / kMergeColumns>(block_groups.count, task % row_tasks * kMergeColumns, part)
      .store_result(pass, pass.query_at(sequence, head, row));
}

}  // namespace

void merge_partials(const AttentionPass& pass, bool early, cudaStream_t stream) {
  const uint32_t tasks =
      pass.round.heads.count * pass.rows * ceil_div(pass.value_columns, kMergeColumns);
  const dim3 grid(ceil_div(tasks, kWarps), std::min(pass.pool_sequences, pass.block_groups.count),
                  (pass.round.end_sequence - pass.round.first_sequence) / pass.pool_sequences);
  const auto* kernel = reinterpret_cast<const void*>(merge);
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = grid, .threads = 32 * kWarps, .early = early}, stream, pass);
}

}  // namespace jaxggml::cuda
