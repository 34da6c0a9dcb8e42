// The engine for every card: warp-wide `mma`, with the activations passing through registers.
#pragma once

#include "cuda/matmul/engine.cuh"

namespace jaxggml::cuda {

template <int kMostTokens, bool kFp8>
struct Mma {
  static constexpr int kTokens = kMostTokens;
  static constexpr int kTokenMultiple = kTokens / 4;
  static constexpr bool kAsynchronous = false;
  static constexpr bool kTradesRegisters = false;
#if __CUDA_ARCH__ < 890
  static constexpr bool kAvailable = !kFp8;
#else
  static constexpr bool kAvailable = true;
#endif

  float sums[kTokens / 2] = {};

  JAXGGML_FN void multiply(PanelWeights& weights, uint32_t panel, uint32_t tokens) {
    // Lanes 8i to 8i + 7 point at chunk i of eight tokens. The swizzle undoes itself.
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t first = panel + lane % 8 * kPanelBytes + (lane / 8 ^ lane % 8) * 16;
#pragma unroll
    for (int start = 0; start < kTokens; start += kTokenMultiple) {
      if (start > 0 && start >= tokens) break;
#pragma unroll
      for (int token = start; token < start + kTokenMultiple; token += 8) {
        uint32_t x[8];
        load_matrices(x, first + token * kPanelBytes);
        load_matrices(x + 4, (first ^ 64) + token * kPanelBytes);
        float fresh[4] = {}, *running = sums + token / 2;
#pragma unroll
        for (int i = 0; i < 4; ++i) mma(kFp8 ? fresh : running, weights[i].words, x + 2 * i);
#pragma unroll
        for (int i = 0; i < 4 && kFp8; ++i) weights.add_scaled(running[i], fresh[i], i);
      }
    }
  }

  JAXGGML_FN void drain() {}

 private:
  JAXGGML_FN static void load_matrices(uint32_t* to, uint32_t address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address));
  }

  JAXGGML_FN static void mma(float* d, const uint32_t* a, const uint32_t* b) {
#define JAXGGML_MMA(shape, types)                                      \
  asm("mma.sync.aligned." shape ".row.col.f32." types ".f32 "          \
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                 \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
    if constexpr (kFp8) {
      JAXGGML_MMA("m16n8k32", "e4m3.e4m3");
    } else {
      JAXGGML_MMA("m16n8k16", "bf16.bf16");
    }
#undef JAXGGML_MMA
  }
};

}  // namespace jaxggml::cuda
