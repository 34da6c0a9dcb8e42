// The gradient of the experts' float weights: a tile of one expert's, summed over all its jobs.
#include <utility>

#include "cuda/experts_backward/step.cuh"

namespace jaxggml::cuda {
namespace {

using Rows = SwizzledTile<kGradientStep>;

template <bool kWgmma>
JAXGGML_FN void sum_tile(const OuterProducts& product) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const uint32_t rows = product.left.columns, columns = product.right.columns;
  const uint32_t row_tiles = ceil_div(rows, kGradientTile);
  const uint32_t column_tiles = ceil_div(columns, kGradientTile);
  const uint32_t first_column = blockIdx.x % column_tiles * kGradientTile;
  const uint32_t first_row = blockIdx.x / column_tiles % row_tiles * kGradientTile;
  const SortedJobs& sorted = product.sorted;
  const uint32_t expert = blockIdx.x / column_tiles / row_tiles;
  const JobRange jobs =
      sorted.is_routed ? sorted.of_experts[expert] : sorted.in_order(expert, product.split_jobs);
  const uint32_t warp = ptx::uniform(threadIdx.x / 32), lane = threadIdx.x % 32;

  // What the slots hold past an operand's last column reaches only sums that are never stored.
  const auto slot_of = [](uint32_t step) {
    return shared_start() + step % kOuterSlots * kGradientSlotBytes;
  };
  const uint32_t steps = ceil_div(jobs.count, kGradientStep), term = threadIdx.x / 4;
  const bool has_rows = TileSums<kWgmma>::has_any_of(rows - first_row);
  constexpr uint32_t kAhead = kOuterSlots - 1;
  TileSums<kWgmma> tile;
  uint32_t job = sorted.job_at(jobs, term);
#pragma unroll 1
  for (uint32_t next = 0; next < steps + kAhead; ++next) {
    const uint32_t later_job = sorted.job_at(jobs, (next + 1) * kGradientStep + term);
    if (next >= kAhead && has_rows) {
      const uint32_t slot = slot_of(next - kAhead);
      const auto load_left = [&](uint32_t (&words)[4], int i) {
        Rows{slot}.load</*kTransposed=*/true>(words, i, 16 * warp);
        std::swap(words[1], words[2]);
      };
      tile.start(load_left, Rows{slot + kGradientOperandBytes});
    }
    if (next < steps) {
      const Rows left{slot_of(next)}, right{slot_of(next) + kGradientOperandBytes};
      fetch_row<kGradientTile, /*kPads=*/false>(left, term, product.left, job, first_row);
      fetch_row<kGradientTile, /*kPads=*/false>(right, term, product.right, job, first_column);
    }
    ptx::commit_copies();
    tile.template end_step<kAhead - 1>();
    job = later_job;
  }

  product.out.specialize([&](OutputFloats out) JAXGGML_INLINE {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = first_row + 16 * warp + lane / 4 + 8 * half;
      if (row >= rows) continue;
#pragma unroll
      for (int i = 2 * half; i < kGradientTile / 2; i += 4) {
        store_chunk<2>(out, uint64_t{expert} * rows + row, first_column + i / 4 * 8 + lane % 4 * 2,
                       columns, {tile.sums[i], tile.sums[i + 1]});
      }
    }
  });
}

template <bool kWgmma>
__global__ void __launch_bounds__(kGradientThreads, 2)
    outer_products(const __grid_constant__ OuterProducts product) {
  if constexpr (TileProducts<kWgmma>::kAvailable) {
    sum_tile<kWgmma>(product);
  } else {
    __trap();  // The host never chooses what the card lacks.
  }
}

}  // namespace

const void* outer_kernel(bool wgmma) {
  return reinterpret_cast<const void*>(wgmma ? outer_products<true> : outer_products<false>);
}

}  // namespace jaxggml::cuda
