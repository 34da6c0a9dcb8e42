// The warp-wide matrix instructions.
//
// Lane 4g + t has rows g and g + 8 of a result of 16 by 8, and in each the columns 2t and 2t + 1.
#pragma once

#include "cuda/factors.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {

// Where a row of 128 bytes keeps each chunk of 16, so that eight rows use different banks.
JAXGGML_FN uint32_t swizzle(uint32_t chunk, uint32_t row) { return chunk ^ row % 8; }

}  // namespace jaxggml::cuda

namespace jaxggml::cuda::ptx {

// d += a · b, for 16 rows and 8 columns.
template <Factors kFactors>
JAXGGML_FN void mma(float* d, const uint32_t* a, const uint32_t* b) {
#define JAXGGML_MMA(shape, types)                                                \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." types                   \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                  \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kFactors == Factors::kFp8) {
    JAXGGML_MMA("m16n8k32", "e4m3.e4m3");
  } else if constexpr (kFactors == Factors::kHalf) {
    JAXGGML_MMA("m16n8k16", "f16.f16");
  } else {
    JAXGGML_MMA("m16n8k16", "bf16.bf16");
  }
#undef JAXGGML_MMA
}

// Loads four matrices of 8 by 8 halves. Lane 8i + r gives the address of row r of matrix i.
template <bool kTransposed = false>
JAXGGML_FN void load_matrices(uint32_t (&words)[4], uint32_t row) {
#define JAXGGML_LOAD(layout)                                                                \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" layout ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])             \
               : "r"(row)                                                                   \
               : "memory")
  if constexpr (kTransposed) {
    JAXGGML_LOAD(".trans");
  } else {
    JAXGGML_LOAD("");
  }
#undef JAXGGML_LOAD
}

// Of a matrix of 8 by 8 halves, two to a lane.
JAXGGML_FN uint32_t transpose(uint32_t word) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(word));
  return word;
}

}  // namespace jaxggml::cuda::ptx
