// rope_store on CUDA, for any heads and caches. One warp handles each head.
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "cuda/ptx.cuh"
#include "cuda/rope/store_floats.h"
#include "cuda/warp.cuh"
#include "formats/rope_head.h"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kWarps = 4;

struct Arguments : RopeStore {
  uint32_t scratch_floats;
  Start start;
};

__global__ void __launch_bounds__(Warp::kSize* kWarps)
    rope_heads(const __grid_constant__ Arguments a) {
  extern __shared__ float rope_scratch[];
  ptx::let_next_kernel_start();
  if (a.start == Start::kEarly) ptx::wait_for_previous_kernel();
  const uint32_t warp = ptx::uniform(threadIdx.x / Warp::kSize), head = blockIdx.x * kWarps + warp;
  if (head >= a.count) return;
  const RopeHead<Warp> own(a, head, rope_scratch + warp * a.scratch_floats);
  own.run([](const char* row, uint32_t bytes) {
    ptx::wait_for_previous_kernel();
    // A wide head is read in several rounds, of which only the first should wait for memory.
    if (const uint32_t at = 128 * Warp::rank(); at < bytes) ptx::prefetch_to_l1(row + at);
  });
}

}  // namespace

void rope_store(const RopeStore& problem, const Queue& queue) {
  if (stores_floats(problem)) return rope_store_floats(problem, queue);
  const uint32_t floats = std::max(problem.heads[RopeStore::kKeys].rows.columns,
                                   problem.heads[RopeStore::kValues].rows.columns);
  const auto* kernel = reinterpret_cast<const void*>(rope_heads);
  prefer_max_shared_memory(kernel);
  launch(kernel,
         {dim3(ceil_div(problem.count, kWarps)), Warp::kSize * kWarps,
          int(kWarps * floats * sizeof(float)), queue.early()},
         queue.stream, Arguments{problem, floats, queue.start});
}

}  // namespace jaxggml::cuda
