// route on CUDA. Many tokens get a warp each, and few a thread for each expert.
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "cuda/ptx.cuh"
#include "cuda/ranking.cuh"

namespace jaxggml::cuda {
namespace {

__global__ void __launch_bounds__(Warp::kSize)
    route_tokens(const __grid_constant__ Routing routing) {
  extern __shared__ int32_t route_scratch[];
  ptx::let_next_kernel_start();
  // Unlike the logits, the bias is in no cache.
  const uint32_t bias_bytes = routing.bias.data ? routing.experts * bytes_of(routing.bias.type) : 0;
  for (uint32_t at = 128 * threadIdx.x; at < bias_bytes; at += 128 * Warp::kSize) {
    ptx::prefetch_line(static_cast<const uint8_t*>(routing.bias.data) + at);
  }
  ptx::wait_for_previous_kernel();
  Router<Warp>(routing, blockIdx.x, route_scratch).run();
}

struct Arguments : Routing {
  Start start;
};

__global__ void __launch_bounds__(kMostRankedExperts, 2)
    rank_experts(const __grid_constant__ Arguments a) {
  extern __shared__ __align__(16) uint8_t ranking_shared[];
  ptx::let_next_kernel_start();
  if (a.start == Start::kEarly) ptx::wait_for_previous_kernel();
  const Ranking ranking(a, blockIdx.x, ranking_shared);
  ptx::wait_for_previous_kernel();
  ranking.rank(0);
  if (threadIdx.x < Warp::kSize) ranking.store();
}

}  // namespace

void route(const Routing& routing, const Queue& queue) {
  if (suits_ranking(routing)) {
    const auto* kernel = reinterpret_cast<const void*>(rank_experts);
    prefer_max_shared_memory(kernel);
    return launch(kernel,
                  {dim3(routing.tokens), int(ranking_threads(routing)),
                   int(ranking_shared_bytes(routing)), queue.early()},
                  queue.stream, Arguments{routing, queue.start});
  }
  const size_t bytes = routing.scratch_words() * sizeof(int32_t);
  if (bytes > 48 << 10) throw std::invalid_argument("there are too many experts for this kernel");
  const auto* kernel = reinterpret_cast<const void*>(route_tokens);
  prefer_max_shared_memory(kernel);
  launch(kernel, {dim3(routing.tokens), Warp::kSize, int(bytes), queue.early()}, queue.stream,
         routing);
}

}  // namespace jaxggml::cuda
