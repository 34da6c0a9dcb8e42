// rope on CUDA. A thread computes a group of neighbouring columns of one head.
#include "core/rope.h"
#include "cuda/floats.cuh"
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 256;

struct Arguments : Rope {
  FastDivisor head_groups, token_groups;
  uint32_t first_token, groups;  // Of this launch.
};

// With groups of eight, no group lies across the edge of the pairs, or of their first half.
template <int kCount>
__global__ void __launch_bounds__(kThreads) turn_heads(const __grid_constant__ Arguments a) {
  ptx::let_next_kernel_start();
  const Rotation& rotation = a.rotation;
  const uint32_t group = blockIdx.x * kThreads + threadIdx.x;
  const auto [in_launch, in_token] = a.token_groups.divmod(group);
  const uint32_t token = a.first_token + in_launch;
  const uint32_t column = a.head_groups.divmod(in_token).remainder * kCount - rotation.start;
  const uint64_t at = (uint64_t{token} * a.token_groups.count + in_token) * kCount;
  ptx::wait_for_previous_kernel();
  if (group >= a.groups) return;

  auto x = load_floats<kCount>(a.x, at);
  if (column < 2 * rotation.pairs) {
    const uint64_t angles = rotation.angles_of(token);
    Values<float, kCount> partners, cos, sin;
    const auto is_second = [&](int i) {
      return rotation.interleaved ? (column + i) % 2 : column >= rotation.pairs;
    };
    if (kCount > 1 && rotation.interleaved) {
      constexpr int kPairs = ceil_div(kCount, 2);
      const auto cosines = load_floats<kPairs>({rotation.cos}, angles + column / 2);
      const auto sines = load_floats<kPairs>({rotation.sin}, angles + column / 2);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        partners.values[i] = x[(i ^ 1) % kCount];
        cos.values[i] = cosines[i / 2], sin.values[i] = sines[i / 2];
      }
    } else {
      const uint32_t distance = rotation.interleaved ? 1 : rotation.pairs;
      const uint32_t pair = rotation.interleaved ? column / 2 : column - is_second(0) * distance;
      partners = load_floats<kCount>(a.x, is_second(0) ? at - distance : at + distance);
      cos = load_floats<kCount>({rotation.cos}, angles + pair);
      sin = load_floats<kCount>({rotation.sin}, angles + pair);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      x.values[i] = x[i] * cos[i] + (is_second(i) ? partners[i] : -partners[i]) * sin[i];
    }
  }
  store_floats(a.out, at, x);
}

}  // namespace

void rope(const Rope& problem, const Queue& queue) {
  const Rotation& rotation = problem.rotation;
  require_aligned({problem.x.data, problem.out.data, rotation.cos, rotation.sin});
  const uint32_t count = (problem.columns | rotation.start | rotation.pairs) % 8 ? 1 : 8;
  const auto* kernel = reinterpret_cast<const void*>(count == 1 ? turn_heads<1> : turn_heads<8>);
  prefer_max_shared_memory(kernel);
  const uint32_t head_groups = problem.columns / count, token_groups = problem.heads * head_groups;
  // A launch counts its groups in 31 bits.
  const uint32_t most_tokens = std::max((INT32_MAX - kThreads) / token_groups, 1u);
  for (uint32_t first = 0; first < problem.tokens; first += most_tokens) {
    const uint32_t groups = std::min(most_tokens, problem.tokens - first) * token_groups;
    launch(kernel,
           {.grid = dim3(ceil_div(groups, kThreads)), .threads = kThreads, .early = queue.early()},
           queue.stream, Arguments{problem, head_groups, token_groups, first, groups});
  }
}

}  // namespace jaxggml::cuda
