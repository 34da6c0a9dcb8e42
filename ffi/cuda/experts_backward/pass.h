// The contract between the kernels of the experts' backward pass and the code that launches them.
//
// Both products sum along an axis that the forward kernels' blocks do not lie on, so both operands
// pass through shared memory. A thread block sums a tile of 128 by 128 results, 64 terms a step.
#pragma once

#include "cuda/jobs/jobs.h"

namespace jaxggml::cuda {

inline constexpr uint32_t kGradientTile = 128;
inline constexpr uint32_t kGradientStep = 64;
inline constexpr uint32_t kGradientThreads = 256;
// A slot has both operands of a step, in bfloat16.
inline constexpr uint32_t kGradientOperandBytes = 2 * kGradientTile * kGradientStep;
inline constexpr uint32_t kGradientSlotBytes = 2 * kGradientOperandBytes;
inline constexpr uint32_t kOuterSlots = 3;

// out[job] = x[job] · w[its expert].
struct TransposedProduct {
  SortedJobs sorted;
  JobRows x;
  Stack w;
  OutputFloats out;
  uint32_t block_values, block_bytes;  // Of the format.
};

// A step's blocks wait in shared memory to be decoded. A row has room for the largest block, at any
// alignment, and an odd number of chunks spreads the rows over the banks.
inline constexpr uint32_t kStagedRowBytes = 15 * 16;
inline constexpr uint32_t kStagedBytes = kGradientStep * kStagedRowBytes;
inline constexpr uint32_t kTransposedSharedBytes = 2 * (kGradientSlotBytes + kStagedBytes);

// out[expert] = the sum of left[job]ᵀ · right[job] over its jobs. Without ids, each `split_jobs`
// consecutive jobs count as an expert.
struct OuterProducts {
  SortedJobs sorted;
  JobRows left, right;
  OutputFloats out;
  uint32_t split_jobs = 0;
};

const void* transposed_kernel(bool wgmma);
const void* outer_kernel(bool wgmma);

// How many thread blocks sum one expert's outer products.
uint32_t outer_tiles(const OuterProducts& products);
void sum_outer_products(const OuterProducts& products, const Queue& queue);

}  // namespace jaxggml::cuda
