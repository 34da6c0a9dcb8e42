// route on CUDA: a token to a warp.
#include "core/router.h"
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {
namespace {

struct Warp {
  static constexpr uint32_t kSize = 32;
  JAXGGML_FN static uint32_t rank() { return threadIdx.x; }
  JAXGGML_FN static void sync() { __syncwarp(); }
  JAXGGML_FN static int32_t max(int32_t own) { return __reduce_max_sync(~0u, own); }
  JAXGGML_FN static int32_t min(int32_t own) { return __reduce_min_sync(~0u, own); }
  JAXGGML_FN static float sum(float own) { return sum_of_lanes(own); }
};

__global__ void __launch_bounds__(Warp::kSize)
    route_tokens(const __grid_constant__ Routing routing) {
  extern __shared__ int32_t route_scratch[];
  Router<Warp>(routing, blockIdx.x, route_scratch).run();
}

}  // namespace

void route(const Routing& routing, cudaStream_t stream) {
  const size_t bytes = routing.scratch_words() * sizeof(int32_t);
  if (bytes > 48 << 10) throw std::invalid_argument("there are too many experts for this kernel");
  launch(reinterpret_cast<const void*>(route_tokens),
         {dim3(routing.tokens), Warp::kSize, int(bytes)}, stream, routing);
}

}  // namespace jaxggml::cuda
