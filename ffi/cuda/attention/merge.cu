// Finishes the sequences that several teams have shared.
#include "cuda/attention/partials.cuh"
#include "cuda/launch.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kWarps = 4;

// blockIdx.y is the sequence. A warp takes some columns of one row of one head.
__global__ void __launch_bounds__(32 * kWarps) merge(const __grid_constant__ AttentionPass pass) {
  const uint32_t sequence = pass.round.first_sequence + blockIdx.y;
  const uint32_t pool = blockIdx.y / pass.pool_sequences;
  const auto teams = Pool(pass, pool).teams_of(sequence);

  const uint32_t task = blockIdx.x * kWarps + threadIdx.x / 32;
  const uint32_t row_tasks = ceil_div(pass.value_columns, kMergeColumns);
  const auto [row, in_round] = pass.round.heads.split(task / row_tasks);
  const uint32_t head = pass.round.first_head + in_round;
  // Even with nothing to do, or the next kernel could start before the one before has ended.
  ptx::wait_for_previous_kernel();
  if (teams.count == 1 || row >= pass.rows) return;
  Merge(teams.count, task % row_tasks * kMergeColumns, [&, row = row](uint32_t i) {
    return partial_at(pass, pool, slot_of(teams.first + i, i == 0), head, row);
  }).store_result(pass, pass.query_at(sequence, head, row));
}

}  // namespace

void merge_partials(const AttentionPass& pass, bool early, cudaStream_t stream) {
  const uint32_t tasks =
      pass.round.heads.count * pass.rows * ceil_div(pass.value_columns, kMergeColumns);
  const dim3 grid(ceil_div(tasks, kWarps), pass.round.end_sequence - pass.round.first_sequence);
  const auto* kernel = reinterpret_cast<const void*>(merge);
  share_multiprocessors(kernel);
  launch(kernel, {.grid = grid, .threads = 32 * kWarps, .early = early}, stream, pass);
}

}  // namespace jaxggml::cuda
