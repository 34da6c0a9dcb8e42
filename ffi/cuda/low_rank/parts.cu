// Adds up the parts of both factors' gradients, which thread blocks summed over different tokens.
#include "cuda/launch.h"
#include "cuda/low_rank/pass.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 256;

struct Both {
  PartSums sums[2];
};

__global__ void __launch_bounds__(kThreads) add_factor_parts(const __grid_constant__ Both both) {
  ptx::wait_for_previous_kernel();
  const PartSums& sums = both.sums[blockIdx.y];
  const uint32_t i = blockIdx.x * kThreads + threadIdx.x;
  if (i >= sums.size) return;
  float total = 0;
#pragma unroll 8
  for (uint32_t part = 0; part < sums.count; ++part)
    total += sums.parts[uint64_t{part} * sums.size + i];
  sums.out.store(i, total);
}

}  // namespace

void add_parts(const PartSums& first, const PartSums& second, const Queue& queue) {
  const dim3 grid(ceil_div(std::max(first.size, second.size), kThreads), 2);
  launch(reinterpret_cast<const void*>(add_factor_parts), {grid, kThreads, 0, queue.early()},
         queue.stream, Both{{first, second}});
}

}  // namespace jaxggml::cuda
