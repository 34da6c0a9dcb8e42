// Unpacks the live part of a cache once, for all the thread blocks of the tiled kernel.
#include "cuda/attention/runs.cuh"
#include "cuda/attention/splits.cuh"
#include "cuda/launch.h"

namespace jaxggml::cuda {
namespace {

JAXGGML_FN void pack_run(const PackedPass& pass, uint32_t sequence, uint32_t head,
                         uint32_t position) {
  const int32_t cell = pass.pages.cell_of(sequence, position);
  const uint32_t area = shared_start() + threadIdx.x / 32 * pass.area.bytes;
  RunReader keys(pass.k, pass.area.k, pass.area, area, cell, head);
  RunReader values(pass.v, pass.area.v, pass.area, area, cell, head);
  values.fetch();
  keys.fetch();
  const auto rows_in = [&](const Packed& packed) {
    return [&](uint32_t panel) {
      return reinterpret_cast<uint4*>(pass.packed_at(packed, sequence, head, panel, position));
    };
  };

  // Within each 32 columns, chunk i takes pair i of every chunk. That gives each thread of the
  // tiled kernel eight neighbouring results.
  uint32_t spoilt = 0;
  values.wait();
  values.write(pass.values.panels, pass.values.panels, spoilt, rows_in(pass.values),
               [](uint32_t i, auto chunk) {
                 const auto pair = [&](uint32_t j) {
                   const uint32_t source = chunk((i & ~3) + j);
                   return source != RunReader::kPadding ? shared_at<uint32_t>(source + i % 4 * 4)
                                                        : 0;
                 };
                 return uint4{pair(0), pair(1), pair(2), pair(3)};
               });
  keys.wait();
  keys.write(pass.keys.panels, 0, spoilt, rows_in(pass.keys));
}

// blockIdx.y is the sequence. Warps take its heads and positions in turn.
__global__ void __launch_bounds__(32 * kPackWarps)
    pack_steps(const __grid_constant__ PackedPass pass) {
  ptx::let_next_kernel_start();
  const uint32_t sequence = pass.round.first_sequence + blockIdx.y;
  const Steps steps =
      steps_over(pass.window_of(sequence).seen_by(0, pass.tokens - 1), pass.step_log2);
  for (uint32_t task = blockIdx.x * kPackWarps + threadIdx.x / 32;;
       task += gridDim.x * kPackWarps) {
    const auto [index, head] = pass.round.heads.divmod(task);
    const uint32_t position = (steps.first << pass.step_log2) + index * kPackStep;
    if (position >= steps.end << pass.step_log2) break;
    pack_run(pass, sequence, pass.round.first_head + head, position);
  }
}

}  // namespace

void pack_cache(const PackedPass& pass, const Card& card, cudaStream_t stream) {
  const uint32_t sequences = pass.round.end_sequence - pass.round.first_sequence;
  const uint32_t tasks = pass.packed_positions / kPackStep * pass.round.heads.count;
  const dim3 grid(
      std::min(ceil_div(tasks, kPackWarps), ceil_div(4u * card.multiprocessors, sequences)),
      sequences);
  const auto* kernel = reinterpret_cast<const void*>(pack_steps);
  const int bytes = kPackWarps * pass.area.bytes;
  allow_shared_bytes(kernel, card.shared_bytes);
  prefer_max_shared_memory(kernel);
  launch(kernel, {grid, 32 * kPackWarps, bytes}, stream, pass);
}

}  // namespace jaxggml::cuda
