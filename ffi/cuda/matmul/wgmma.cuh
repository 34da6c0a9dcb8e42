// Hopper's engine: `wgmma` across four warps, which reads the activations from shared memory.
#pragma once

#include "cuda/matmul/engine.cuh"
#include "cuda/matmul/wgmma_ptx.cuh"

namespace jaxggml::cuda {

template <int kMostTokens, bool kFp8>
struct Wgmma {
  static constexpr int kTokens = kMostTokens;
  // The narrowest instruction takes 32 tokens. What it reads past a smaller tile is dropped.
  static constexpr int kTokenMultiple = kTokens == 32 ? 8 : 32;
  // Whether `multiply` returns with its panel still being read, and only the one before finished.
  static constexpr bool kAsynchronous = !kFp8;
  static constexpr bool kTradesRegisters = true;
  static constexpr bool kAvailable = ptx::kHasWgmma;

  float sums[kTokens / 2] = {};

  JAXGGML_FN Wgmma() { pin(sums); }

  JAXGGML_FN void multiply(PanelWeights& weights, uint32_t panel, uint32_t tokens) {
    pin(weights.lower);
    pin(weights.upper);
    if constexpr (kAsynchronous) {
      with_width<kTokens>(tokens, [&](auto width) { start<width>(sums, weights, panel); });
      ptx::wait_for_wgmmas<1>();
    } else {
      // A panel's own sums have registers for half of a wide tile. While this warpgroup adds them,
      // the other one has the tensor cores.
      constexpr int kPart = kTokens < 128 ? kTokens : 128;
#pragma unroll
      for (int first = 0; first < kTokens; first += kPart) {
        if (first > 0 && first >= tokens) break;
        with_width<kPart>(tokens - first, [&](auto width) {
          float fresh[width / 2];
          start<width>(fresh, weights, panel + first * kPanelBytes);
          ptx::wait_for_wgmmas<0>();
          pin(fresh);
#pragma unroll
          for (int i = 0; i < width / 2; ++i) weights.add_scaled(sums[first / 2 + i], fresh[i], i);
        });
      }
    }
  }

  JAXGGML_FN void drain() {
    if constexpr (kAsynchronous) {
      ptx::wait_for_wgmmas<0>();
      pin(sums);
    }
  }

 private:
  // Picks the narrowest instruction that covers `tokens`, or else the one for kMost.
  template <int kMost>
  JAXGGML_FN static void with_width(uint32_t tokens, auto body) {
    with_constant<1, kMost / 32>(ceil_div(tokens, 32u), [&](auto count) {
      body(std::integral_constant<int, 32 * count>{});
    });
  }

  template <int kWidth>
  JAXGGML_FN static void start(float* to, const PanelWeights& weights, uint32_t panel) {
    const uint64_t x = ptx::swizzled_rows(panel);
    ptx::begin_wgmmas();
    ptx::wgmma<kWidth, kFp8, /*kAdd=*/!kFp8>(to, weights[0].words, x);
#pragma unroll
    for (int i = 1; i < 4; ++i) ptx::wgmma<kWidth, kFp8, true>(to, weights[i].words, x + 2 * i);
    ptx::commit_wgmmas();
  }
};

}  // namespace jaxggml::cuda
