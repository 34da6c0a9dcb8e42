// rope on CUDA. A thread computes a group of neighbouring columns of one head.
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "cuda/ptx.cuh"
#include "cuda/rope/turn.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 256;

struct Arguments : Rope {
  FastDivisor head_groups, token_groups;
  uint32_t first_token, groups;  // Of this launch.
};

template <int kCount>
__global__ void __launch_bounds__(kThreads) turn_heads(const __grid_constant__ Arguments a) {
  ptx::let_next_kernel_start();
  const uint32_t group = blockIdx.x * kThreads + threadIdx.x;
  const auto [in_launch, in_token] = a.token_groups.divmod(group);
  const uint32_t token = a.first_token + in_launch;
  const uint64_t at = (uint64_t{token} * a.token_groups.count + in_token) * kCount;
  ptx::wait_for_previous_kernel();
  if (group >= a.groups) return;

  const Turn<kCount> turn(a.rotation, token, a.head_groups.divmod(in_token).remainder * kCount);
  a.x.specialize([&](InputFloats x) {
    const auto own = load_floats<kCount>(x, at);
    store_floats(a.out, at, turn.apply(own, load_floats<kCount>(x, at + turn.distance())));
  });
}

}  // namespace

void rope(const Rope& problem, const Queue& queue) {
  const Rotation& rotation = problem.rotation;
  require_aligned({problem.x.data, problem.out.data, rotation.cos, rotation.sin});
  const uint32_t count = turns_in_eights(rotation, problem.columns) ? 8 : 1;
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
