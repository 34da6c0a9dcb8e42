// route on CUDA. One warp handles each token.
#include "core/router.h"
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "cuda/ptx.cuh"
#include "cuda/warp.cuh"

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

}  // namespace

void route(const Routing& routing, const Queue& queue) {
  const size_t bytes = routing.scratch_words() * sizeof(int32_t);
  if (bytes > 48 << 10) throw std::invalid_argument("there are too many experts for this kernel");
  const auto* kernel = reinterpret_cast<const void*>(route_tokens);
  prefer_max_shared_memory(kernel);
  launch(kernel, {dim3(routing.tokens), Warp::kSize, int(bytes), queue.early()}, queue.stream,
         routing);
}

}  // namespace jaxggml::cuda
