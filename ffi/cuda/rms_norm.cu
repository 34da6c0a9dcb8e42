// rms_norm on CUDA. One thread block handles each row, or several short ones.
#include <algorithm>

#include "cuda/floats.cuh"
#include "cuda/joint.h"
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kMostThreads = 512;
// The rows of heads take a part of a warp. A thread block for each would mostly be starting.
constexpr uint32_t kShortRowThreads = 128;

struct Arguments {
  Normalizing problems[kMostJoinedProducts];
  uint32_t count;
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
JAXGGML_FN void normalize(const Normalizing& problem, FastDivisor row_threads) {
  const uint32_t threads = row_threads.count;
  const auto [in_block, rank] = row_threads.divmod(threadIdx.x);
  const uint64_t index = uint64_t{blockIdx.x} * row_threads.divmod(blockDim.x).quotient + in_block;
  const uint32_t groups = problem.columns / kCount, first = min(rank, groups - 1);
  const uint64_t row = std::min<uint64_t>(index, problem.rows - 1) * groups;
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

// In a chain, a norm reads only those results of the earlier ones that its own thread block wrote.
template <int kCount, bool kGated, bool kChained>
__global__ void __launch_bounds__(kMostThreads)
    normalize_rows(const __grid_constant__ Arguments a) {
  ptx::let_next_kernel_start();
  if (a.start == Start::kEarly) ptx::wait_for_previous_kernel();
  if constexpr (kChained) {
    const uint32_t column = min(kCount * threadIdx.x, a.problems[0].columns - 1);
#pragma unroll 1
    for (uint32_t i = 1; i < a.count; ++i)
      ptx::prefetch_to_l1(a.problems[i].norm.gain.from(column).data);
#pragma unroll 1
    for (uint32_t i = 0; i < a.count; ++i)
      normalize<kCount, kGated>(a.problems[i], a.row_threads), __syncthreads();
  } else {
    normalize<kCount, kGated>(a.problems[0], a.row_threads);
  }
}

template <int kCount>
const void* kernel_of(bool gated, bool chained) {
  return reinterpret_cast<const void*>(chained ? normalize_rows<kCount, false, true>
                                       : gated ? normalize_rows<kCount, true, false>
                                               : normalize_rows<kCount, false, false>);
}

}  // namespace

void rms_norm(std::span<const Normalizing> chain, const Queue& queue) {
  const Normalizing& problem = chain[0];
  const bool chained = chain.size() > 1;
  for (const Normalizing& own : chain) {
    require_aligned(
        {own.x.data, own.norm.gain.data, own.gate.data, own.residual.values.data, own.out.data});
    if (chain.size() > kMostJoinedProducts || own.rows != problem.rows ||
        own.columns != problem.columns || (chained && own.gate.data))
      throw std::invalid_argument("these norms cannot share a launch");
  }
  const uint32_t count = problem.columns % 8 ? 1 : 8;
  const void* kernel = (count == 1 ? kernel_of<1> : kernel_of<8>)(problem.gate.data, chained);
  const uint32_t groups = problem.columns / count;
  const uint32_t row_threads =
      groups <= 32 ? std::bit_ceil(groups) : std::min(round_up(groups, 32u), kMostThreads);
  const int threads = groups <= 32 ? kShortRowThreads : row_threads;
  const dim3 grid(ceil_div<uint64_t>(problem.rows, threads / row_threads));
  prefer_max_shared_memory(kernel);
  Arguments a{.count = uint32_t(chain.size()), .row_threads = row_threads, .start = queue.start};
  std::ranges::copy(chain, a.problems);
  launch(kernel, {.grid = grid, .threads = threads, .early = queue.early()}, queue.stream, a);
}

}  // namespace jaxggml::cuda
