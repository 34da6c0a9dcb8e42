// The engine for every card: warp-wide `mma`, with the activations passing through registers.
#pragma once

#include <numeric>

#include "cuda/matmul/engine.cuh"
#include "cuda/matmul/panels.cuh"
#include "cuda/mma_ptx.cuh"
#include "lanes/lanes.h"

namespace jaxggml::cuda {

// Reads a thread's part of the first eight tokens of a panel.
JAXGGML_FN void read_eight_tokens(const uint8_t* panel, uint32_t (&x)[8]) {
  const uint32_t token = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    read_shared<16, 4>(panel + token * kPanelBytes + swizzle(2 * quarter + i, token) * 16,
                       x + 4 * i);
  }
}

template <int kWidth, bool kFp8>
struct MmaEngine {
  static constexpr int kTokens = kWidth;
  static constexpr bool kAsynchronous = false;
  static constexpr bool kRoomy = kWidth <= 32;  // Whether there are registers to spare.

  float sums[kTokens / 2] = {};

  JAXGGML_FN void multiply(const PanelWeights& weights, const uint8_t* panel, PanelScales scales) {
    // An instruction waits for the last one on the same sums, so those of several tokens alternate.
    constexpr int kGroups = std::gcd(kWidth / 8, 4);
#pragma unroll
    for (int first = 0; first < kWidth / 8; first += kGroups) {
      uint32_t x[kGroups][8];
      float fresh[4 * kGroups] = {}, *running = sums + 4 * first;
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        read_eight_tokens(panel + 8 * (first + g) * kPanelBytes, x[g]);
      }
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        const int g = i % kGroups, part = i / kGroups;
        ptx::mma<kFp8 ? Factors::kFp8 : Factors::kBfloat>((kFp8 ? fresh : running) + 4 * g,
                                                          weights[part].words, x[g] + 2 * part);
      }
      if constexpr (kFp8) scales.add(running, fresh);
    }
  }
};

template <bool kFp8, int... kWidths>
struct Mma {
  using Widths = cuda::Widths<kWidths...>;
  template <int kWidth>
  using Engine = MmaEngine<kWidth, kFp8>;

  static constexpr bool kWarpgroups = false;
#if __CUDA_ARCH__ < 890
  static constexpr bool kAvailable = !kFp8;
#else
  static constexpr bool kAvailable = true;
#endif
};

template <bool kFp8>
using NarrowMma = Mma<kFp8, 8, 16, 32>;
template <bool kFp8>
using WideMma = Mma<kFp8, 48, 64, 80, 96, 128>;

}  // namespace jaxggml::cuda
