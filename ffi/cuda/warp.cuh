// A warp as a thread group, for the code in core/ that is generic over its `ThreadGroup`.
#pragma once

#include "cuda/scan.cuh"

namespace jaxggml::cuda {

struct Warp {
  static constexpr uint32_t kSize = 32;
  JAXGGML_FN static uint32_t rank() { return threadIdx.x % kSize; }
  JAXGGML_FN static void sync() { __syncwarp(); }
  JAXGGML_FN static int32_t max(int32_t own) { return __reduce_max_sync(~0u, own); }
  JAXGGML_FN static int32_t min(int32_t own) { return __reduce_min_sync(~0u, own); }
  JAXGGML_FN static float sum(float own) { return sum_of_lanes(own); }
  // The value of the member whose rank differs in `bit`.
  JAXGGML_FN static float exchange(float own, uint32_t bit) {
    return __shfl_xor_sync(~0u, own, bit);
  }
};

}  // namespace jaxggml::cuda
