// rms_norm on CUDA. One thread block handles each row.
#include <algorithm>

#include "cuda/floats.cuh"
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kMostThreads = 512;

template <int kCount>
JAXGGML_FN Values<float, kCount> load(InputFloats from, uint64_t at) {
  Values<float, kCount> wide;
  visit_float_type(from.type, [&]<class T>(T) {
    const auto stored = static_cast<const Values<T, kCount>*>(from.data)[at];
#pragma unroll
    for (int i = 0; i < kCount; ++i) wide.values[i] = stored[i];
  });
  return wide;
}

JAXGGML_FN float sum_of_block(float own) {
  __shared__ float of_warps[kMostThreads / 32];
  const uint32_t lane = threadIdx.x % 32;
  own = sum_of_lanes(own);
  if (lane == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  return sum_of_lanes(lane < blockDim.x / 32 ? of_warps[lane] : 0);
}

// A thread takes groups of kCount values. It keeps its first, so only long rows are read twice.
template <int kCount>
__global__ void __launch_bounds__(kMostThreads)
    normalize_rows(const __grid_constant__ Normalizing problem) {
  const uint32_t groups = problem.columns / kCount, first = min(threadIdx.x, groups - 1);
  const uint64_t row = uint64_t{blockIdx.x} * groups;
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  auto x = load<kCount>(problem.x, row + first), gains = load<kCount>(problem.norm.gain, first);
  const Residual& residual = problem.residual;
  Values<float, kCount> addends{};
  if (residual.values.data) addends = load<kCount>(residual.values, row + first);

  float squares = 0;
  for (uint32_t group = threadIdx.x; group < groups; group += blockDim.x) {
    const auto values = group == first ? x : load<kCount>(problem.x, row + group);
#pragma unroll
    for (int i = 0; i < kCount; ++i) squares += values[i] * values[i];
  }
  const float factor = problem.norm.factor(sum_of_block(squares), problem.columns);

  for (uint32_t group = threadIdx.x; group < groups; group += blockDim.x) {
    if (group != first) {
      x = load<kCount>(problem.x, row + group), gains = load<kCount>(problem.norm.gain, group);
      if (residual.values.data) addends = load<kCount>(residual.values, row + group);
    }
    visit_float_type(problem.out.type, [&]<class T>(T) {
      Values<T, kCount> results;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float y = x[i] * factor * gains[i];
        results.values[i] = T(residual.values.data ? addends[i] + residual.factor * y : y);
      }
      static_cast<Values<T, kCount>*>(problem.out.data)[row + group] = results;
    });
  }
}

}  // namespace

void rms_norm(const Normalizing& problem, const Queue& queue) {
  require_aligned(
      {problem.x.data, problem.norm.gain.data, problem.residual.values.data, problem.out.data});
  const uint32_t count = problem.columns % 8 ? 1 : 8;
  const auto* kernel =
      reinterpret_cast<const void*>(count == 1 ? normalize_rows<1> : normalize_rows<8>);
  const int threads = std::min(round_up(problem.columns / count, 32u), kMostThreads);
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = dim3(problem.rows), .threads = threads, .early = queue.early()},
         queue.stream, problem);
}

}  // namespace jaxggml::cuda
