// Reductions and prefix sums over the threads of a warp or of a block.
#pragma once

#include "core/numeric.h"

namespace jaxggml::cuda {

// Over the lanes whose numbers differ from this one's only in the bits from kFrom up to below kTo.

template <int kFrom = 1, int kTo = 32>
JAXGGML_FN float across_lanes(float own, auto join) {
#pragma unroll
  for (int bit = kFrom; bit < kTo; bit *= 2) own = join(own, __shfl_xor_sync(~0u, own, bit));
  return own;
}

template <int kFrom = 1, int kTo = 32>
JAXGGML_FN float sum_of_lanes(float own) {
  return across_lanes<kFrom, kTo>(own, [](float a, float b) { return a + b; });
}

template <int kFrom = 1, int kTo = 32>
JAXGGML_FN float max_of_lanes(float own) {
  return across_lanes<kFrom, kTo>(own, [](float a, float b) { return fmaxf(a, b); });
}

// The sum over each `count` lanes, which is a power of two that only the launch knows.
JAXGGML_FN float sum_of_neighbours(float own, uint32_t count) {
  for (uint32_t bit = 1; bit < count; bit *= 2) own += __shfl_xor_sync(~0u, own, bit);
  return own;
}

// The sum over this lane and those before it.
template <class T>
JAXGGML_FN T scan_warp(T own) {
#pragma unroll
  for (uint32_t distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(~0u, own, distance);
    if (threadIdx.x % 32 >= distance) own += earlier;
  }
  return own;
}

// The sum over the threads before this one, plus `total`, which then grows by the sum over all.
// `of_warps` is a word of shared memory for each warp. Two calls need a barrier between them.
JAXGGML_FN uint32_t scan(uint32_t own, uint32_t& total, uint32_t* of_warps) {
  const uint32_t lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const uint32_t through = scan_warp(own);
  if (lane == 31) of_warps[warp] = through;
  __syncthreads();
  const uint32_t of_warp = lane < blockDim.x / 32 ? of_warps[lane] : 0;
  const uint32_t before = total + __reduce_add_sync(~0u, lane < warp ? of_warp : 0);
  total += __reduce_add_sync(~0u, of_warp);
  return before + through - own;
}

}  // namespace jaxggml::cuda
