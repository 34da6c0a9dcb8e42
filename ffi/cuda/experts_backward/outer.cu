// The gradient of the experts' float weights: a tile of one expert's, summed over all its jobs.
#include <utility>

#include "cuda/experts_backward/steps.cuh"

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

  const uint32_t term = threadIdx.x / 4;
  uint32_t next_job = sorted.job_at(jobs, term);
  const auto fetch = [&](uint32_t step, uint32_t left, uint32_t right) JAXGGML_INLINE {
    const uint32_t job = next_job;
    next_job = sorted.job_at(jobs, (step + 1) * kGradientStep + term);
#pragma unroll 1
    for (uint32_t chunk = threadIdx.x % 4; chunk < kGradientTile / 8; chunk += 4) {
      const uint32_t offset = Rows::offset_of(term, chunk);
      fetch_chunk(left + offset, product.left, job, first_row + 8 * chunk);
      fetch_chunk(right + offset, product.right, job, first_column + 8 * chunk);
    }
  };
  const auto load_left = [&](uint32_t (&words)[4], uint32_t left, int i) {
    Rows{left}.load</*kTransposed=*/true>(words, 16 * i, 16 * warp);
    std::swap(words[1], words[2]);
  };
  float sums[kGradientTile / 2] = {};
  sum_steps<kWgmma>(sums, ceil_div(jobs.count, kGradientStep),
                    first_row + 16 * (kWgmma ? warp / 4 * 4 : warp) < rows, fetch, load_left);

  product.out.specialize([&](OutputFloats out) JAXGGML_INLINE {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t row = first_row + 16 * warp + lane / 4 + 8 * half;
      if (row >= rows) continue;
#pragma unroll
      for (int i = 2 * half; i < kGradientTile / 2; i += 4) {
        store_chunk<2>(out, uint64_t{expert} * rows + row, first_column + i / 4 * 8 + lane % 4 * 2,
                       columns, {sums[i], sums[i + 1]});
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
