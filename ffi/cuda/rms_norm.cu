// rms_norm on CUDA. One thread block handles each row, or several short ones.
#include <algorithm>

#include "cuda/floats.cuh"
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kMostThreads = 512;
// The rows of heads take a part of a warp. A thread block for each would mostly be starting.
constexpr uint32_t kShortRowThreads = 128;

struct Arguments : Normalizing {
  FastDivisor row_threads;  // All of a thread block's, or a power of two up to 32.
  Start start;
};

template <int kCount>
JAXGGML_FN Values<float, kCount> load(InputFloats from, uint64_t group) {
  return load_floats<kCount>(from, group * kCount);
}

JAXGGML_FN float sum_of_row(float own, uint32_t threads) {
  if (threads <= 32) return sum_of_neighbours(own, threads);
  __shared__ float of_warps[kMostThreads / 32];
  const uint32_t lane = threadIdx.x % 32;
  own = sum_of_lanes(own);
  if (lane == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  return sum_of_lanes(lane < blockDim.x / 32 ? of_warps[lane] : 0);
}

// A thread takes groups of kCount values. It keeps its first, so only long rows are read twice.
template <int kCount, bool kGated>
__global__ void __launch_bounds__(kMostThreads)
    normalize_rows(const __grid_constant__ Arguments problem) {
  const uint32_t threads = problem.row_threads.count;
  const auto [in_block, rank] = problem.row_threads.divmod(threadIdx.x);
  const uint64_t index =
      uint64_t{blockIdx.x} * problem.row_threads.divmod(blockDim.x).quotient + in_block;
  const uint32_t groups = problem.columns / kCount, first = min(rank, groups - 1);
  const uint64_t row = std::min<uint64_t>(index, problem.rows - 1) * groups;
  ptx::let_next_kernel_start();
  if (problem.start == Start::kEarly) ptx::wait_for_previous_kernel();
  auto gains = load<kCount>(problem.norm.gain, first);  // Unlike `x`, they are in no cache.
  ptx::wait_for_previous_kernel();
  auto x = load<kCount>(problem.x, row + first);
  const Residual& residual = problem.residual;
  Values<float, kCount> addends{}, gates{};
  const auto load_optional = [&](uint32_t group) {
    if (residual.values.data) addends = load<kCount>(residual.values, row + group);
    if (kGated) gates = load<kCount>(problem.gate, row + group);
  };
  load_optional(first);

  float squares = 0;
  for (uint32_t group = rank; group < groups; group += threads) {
    const auto values = group == first ? x : load<kCount>(problem.x, row + group);
#pragma unroll
    for (int i = 0; i < kCount; ++i) squares += values[i] * values[i];
  }
  const float factor = problem.norm.factor(sum_of_row(squares, threads), problem.columns);
  if (index >= problem.rows) return;

  for (uint32_t group = rank; group < groups; group += threads) {
    if (group != first) {
      x = load<kCount>(problem.x, row + group), gains = load<kCount>(problem.norm.gain, group);
      load_optional(group);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float normalized = x[i] * factor * gains[i];
      const float y = kGated ? Glu{GluKind::kSwiglu}(gates[i], normalized) : normalized;
      x.values[i] = residual.values.data ? addends[i] + residual.factor * y : y;
    }
    store_floats(problem.out, (row + group) * kCount, x);
  }
}

template <int kCount>
const void* kernel_of(bool gated) {
  return reinterpret_cast<const void*>(gated ? normalize_rows<kCount, true>
                                             : normalize_rows<kCount, false>);
}

}  // namespace

void rms_norm(const Normalizing& problem, const Queue& queue) {
  require_aligned({problem.x.data, problem.norm.gain.data, problem.gate.data,
                   problem.residual.values.data, problem.out.data});
  const uint32_t count = problem.columns % 8 ? 1 : 8;
  const void* kernel = (count == 1 ? kernel_of<1> : kernel_of<8>)(problem.gate.data);
  const uint32_t groups = problem.columns / count;
  const uint32_t row_threads =
      groups <= 32 ? std::bit_ceil(groups) : std::min(round_up(groups, 32u), kMostThreads);
  const int threads = groups <= 32 ? kShortRowThreads : row_threads;
  const dim3 grid(ceil_div<uint64_t>(problem.rows, threads / row_threads));
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = grid, .threads = threads, .early = queue.early()}, queue.stream,
         Arguments{problem, row_threads, queue.start});
}

}  // namespace jaxggml::cuda
