// The running sums of a softmax, and how threads combine theirs. The order is fixed, so results are
// reproducible bit for bit.
#pragma once

#include "core/soft_max.h"
#include "cuda/floats.cuh"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {

// Of some logits: the largest, and the sum of exp(logit − peak).
struct alignas(8) Tally {
  float peak, total;

  JAXGGML_FN float total_below(float higher) const { return total * fast_exp(peak - higher); }

  JAXGGML_FN Tally operator+(Tally other) const {
    const float higher = fmaxf(peak, other.peak);
    return {higher, total_below(higher) + other.total_below(higher)};
  }
};

// Over each aligned group of `lanes` lanes, a power of two below 32.
JAXGGML_FN Tally join_lanes(Tally own, uint32_t lanes) {
  const auto fold = [lanes](float x, auto join) {
#pragma unroll
    for (uint32_t distance = 1; distance < 16; distance *= 2) {
      if (distance >= lanes) break;
      x = join(x, __shfl_xor_sync(~0u, x, distance));
    }
    return x;
  };
  const float peak = fold(own.peak, [](float a, float b) { return fmaxf(a, b); });
  return {peak, fold(own.total_below(peak), [](float a, float b) { return a + b; })};
}

JAXGGML_FN Tally join_warp(Tally own) {
  // Turns floats into integers of the same order, and back. No peak is NaN.
  const auto flip = [](int32_t bits) { return bits ^ (bits >> 31 & INT32_MAX); };
  const float peak = bits_as<float>(flip(__reduce_max_sync(~0u, flip(bits_as<int32_t>(own.peak)))));
  return {peak, sum_of_lanes(own.total_below(peak))};
}

// Every warp does this for itself.
JAXGGML_FN Tally join_all(const Tally* tallies, uint32_t count) {
  const uint32_t lane = threadIdx.x % 32;
  Tally own = lane < count ? tallies[lane] : Tally{kLowestPeak, 0};
#pragma unroll 1
  for (uint32_t i = lane + 32; i < count; i += 32) own = own + tallies[i];
  return join_warp(own);
}

// In shared memory: where the warps of a thread block, or of a cluster, leave their tallies.
template <int kMostWarps>
class TallyExchange {
 public:
  JAXGGML_FN Tally join_block(Tally of_warp) {
    if (threadIdx.x % 32 == 0) tallies_[threadIdx.x / 32] = of_warp;
    __syncthreads();
    return join_all(tallies_, blockDim.x / 32);
  }

  // Comes first in a cluster of `blocks`, so that all are ready by the time they have tallies.
  JAXGGML_FN void open_cluster(uint32_t blocks) {
    if (threadIdx.x == 0) {
      ptx::init_barrier(ptx::shared_address(&barrier_));
      ptx::expect_bytes(ptx::shared_address(&barrier_), blocks * (blockDim.x / 32) * sizeof(Tally));
      ptx::publish_barriers();
    }
    __syncwarp();
    JAXGGML_SM90_ASM("barrier.cluster.arrive.relaxed;" :: : "memory");
  }

  // Each warp sends to every thread block. Ordinary stores would need a fence of the whole card.
  JAXGGML_FN Tally join_cluster(Tally of_warp, uint32_t block, uint32_t blocks) {
    const uint32_t warps = blockDim.x / 32, barrier = ptx::shared_address(&barrier_);
    JAXGGML_SM90_ASM("barrier.cluster.wait;" :: : "memory");
    if (const uint32_t lane = threadIdx.x % 32; lane < blocks) {
      JAXGGML_SM90_ASM(
          "{ .reg .b32 to, barrier;\n"
          "  mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 barrier, %1, %2;\n"
          "  st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [to], %3, [barrier]; }" ::
              "r"(ptx::shared_address(tallies_ + block * warps + threadIdx.x / 32)),
          "r"(barrier), "r"(lane), "l"(bits_as<uint64_t>(of_warp)) : "memory");
    }
    ptx::wait_for_barrier(barrier, 0);
    return join_all(tallies_, blocks * warps);
  }

 private:
  Tally tallies_[kMostWarps];
  uint64_t barrier_;
};

}  // namespace jaxggml::cuda
