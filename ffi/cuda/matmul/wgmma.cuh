// Hopper's engine: `wgmma` across four warps, which reads the activations from shared memory.
#pragma once

#include "cuda/matmul/engine.cuh"
#include "cuda/wgmma_ptx.cuh"

namespace jaxggml::cuda {

// For decoded weights, in registers.
template <int kWidth>
struct WgmmaEngine {
  static constexpr int kTokens = kWidth;
  // Whether `multiply` returns with its panel still being read, and only the one before finished.
  static constexpr bool kAsynchronous = true;
  static constexpr bool kRoomy = kWidth <= 192;

  float sums[kTokens / 2] = {};

  JAXGGML_FN WgmmaEngine() { pin(sums); }

  JAXGGML_FN void multiply(PanelWeights& weights, const uint8_t* panel, PanelScales) {
    const uint64_t x = ptx::swizzled_rows(panel);
    pin(weights.lower);
    pin(weights.upper);
    ptx::begin_wgmmas();
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ptx::wgmma_registers<Factors::kBfloat, kTokens>(sums, weights[i].words, x + 2 * i);
    ptx::commit_wgmmas();
    ptx::wait_for_wgmmas<1>();
  }

  JAXGGML_FN void drain() {
    ptx::wait_for_wgmmas<0>();
    pin(sums);
  }
};

// For FP8 weights, in shared memory.
template <int kWidth>
struct Fp8WgmmaEngine {
  static constexpr int kTokens = kWidth;

  float sums[kTokens / 2] = {};

  // A panel's own sums have registers for 128 tokens. While one warpgroup adds them, the other has
  // the tensor cores. `done_reading` is called as soon as it is true.
  template <int kFirst = 0>
  JAXGGML_FN void multiply(const uint8_t* weights, const uint8_t* panel, PanelScales scales,
                           auto done_reading) {
    constexpr int kPart =
        kTokens > 128 && kTokens % 64 == 0 ? kTokens / 2 : std::min(kTokens - kFirst, 128);
    const uint64_t w = ptx::swizzled_rows(weights),
                   x = ptx::swizzled_rows(panel + kFirst * kPanelBytes);
    float fresh[kPart / 2];
    ptx::begin_wgmmas();
    ptx::wgmma_shared<Factors::kFp8, kPart, /*kAdd=*/false>(fresh, w, x);
#pragma unroll
    for (int i = 2; i < 8; i += 2)
      ptx::wgmma_shared<Factors::kFp8, kPart, /*kAdd=*/true>(fresh, w + i, x + i);
    ptx::commit_wgmmas();
    ptx::wait_for_wgmmas<0>();
    if constexpr (kFirst + kPart == kTokens) done_reading();
    pin(fresh);
    scales.add(sums + kFirst / 2, fresh);
    if constexpr (kFirst + kPart < kTokens) {
      multiply<kFirst + kPart>(weights, panel, scales, done_reading);
    }
  }
};

template <template <int> class EngineOfWidth, int... kWidths>
struct Wgmma {
  using Widths = cuda::Widths<kWidths...>;
  template <int kWidth>
  using Engine = EngineOfWidth<kWidth>;

  static constexpr bool kWarpgroups = true;
  static constexpr bool kAvailable = ptx::kHasWgmma;
};

using WideWgmma = Wgmma<WgmmaEngine, 48, 64, 80, 96, 128, 160, 192, 256>;
using WideFp8Wgmma = Wgmma<Fp8WgmmaEngine, 64, 96, 128, 160, 192, 256>;

}  // namespace jaxggml::cuda
