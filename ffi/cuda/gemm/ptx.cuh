// The instructions that only the 8-bit GEMM uses.
#pragma once

#include "cuda/wgmma_ptx.cuh"

namespace jaxggml::cuda::ptx {

// d += a · b, for 16 rows and 8 columns of int8.
JAXGGML_FN void mma_int8(int* d, const uint32_t* a, const uint32_t* b) {
  asm volatile(
      "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
      "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// Starts d = a · b or d += a · b, for 64 by 128 results, with both operands in shared memory. They
// are int8, or with sums in float32, FP8.
template <bool kAdd>
JAXGGML_FN void wgmma_bytes(int* d, uint64_t a, uint64_t b) {
  constexpr int kTokens = 128;
  if constexpr (kAdd) {
    JAXGGML_WGMMA(128, "k32.s32.s8.s8", "%64, %65, 1", "+r", "l"(a), "l"(b));
  } else {
    JAXGGML_WGMMA(128, "k32.s32.s8.s8", "%64, %65, 0", "=r", "l"(a), "l"(b));
  }
}

template <bool kAdd>
JAXGGML_FN void wgmma_bytes(float* d, uint64_t a, uint64_t b) {
  wgmma_shared<Factors::kFp8, 128, kAdd>(d, a, b);
}

// Copies a box of a five-dimensional map to both thread blocks of a cluster. Its corner is zero on
// the three middle axes.
JAXGGML_FN void box_copy_to_pair(uint32_t to, const void* map, uint32_t outer, uint32_t column,
                                 uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::"
      "cluster"
      " [%0], [%1, {%2, 0, 0, 0, %3}], [%4], %5;" ::"r"(to),
      "l"(map), "r"(column), "r"(outer), "r"(barrier), "h"(uint16_t{3})
      : "memory");
}

}  // namespace jaxggml::cuda::ptx
