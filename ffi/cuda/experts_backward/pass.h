// The contract between the kernels of the experts' backward pass and the code that launches them.
//
// Both products sum along an axis that the forward kernels' blocks do not lie on, so both operands
// pass through shared memory. A thread block sums a tile of 128 by 128 results, 64 terms a step.
#pragma once

#include "core/problems.h"
#include "cuda/queue.h"

namespace jaxggml::cuda {

inline constexpr uint32_t kGradientTile = 128;
inline constexpr uint32_t kGradientStep = 64;
inline constexpr uint32_t kGradientThreads = 256;
// Two steps, of two bfloat16 operands each.
inline constexpr uint32_t kGradientOperandBytes = 2 * kGradientTile * kGradientStep;
inline constexpr uint32_t kGradientSharedBytes = 4 * kGradientOperandBytes;

// Some consecutive entries of `SortedJobs::jobs`, all of one expert.
struct alignas(16) JobRange {
  uint32_t expert, first, count;
};

// The jobs by expert, each expert's in their own order. Ids out of range count as one more expert.
struct SortedJobs {
  const int32_t* ids;
  uint32_t count, experts;
  uint32_t* jobs;
  JobRange* of_experts;
  JobRange* tiles;  // Some have no jobs.

  constexpr uint32_t tile_count() const { return count / kGradientTile + experts + 1; }
};

// Rows of activations: one for each job, or one for each `sharers` consecutive jobs.
struct JobRows {
  InputFloats values;
  uint32_t columns;
  FastDivisor sharers;
};

// out[job] = x[job] · w[its expert].
struct TransposedProduct {
  SortedJobs sorted;
  JobRows x;
  Stack w;
  OutputFloats out;
};

// out[expert] = the sum of left[job]ᵀ · right[job] over its jobs.
struct OuterProducts {
  SortedJobs sorted;
  JobRows left, right;
  OutputFloats out;
};

void sort_jobs(const SortedJobs& sorted, const Queue& queue);
const void* transposed_kernel(bool wgmma);
const void* outer_kernel(bool wgmma);

}  // namespace jaxggml::cuda
