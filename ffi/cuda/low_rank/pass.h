// The contract between the kernels of `low_rank`, y = (x · downᵀ) · upᵀ, and their launches.
//
// Both factors are so thin that the time is that of reading x and writing y, or for a few tokens,
// that of a launch. So one kernel runs both products, and the hidden values stay in it.
//
//   slab   16 of the hidden values.
//   group  32 columns of x or of y.
#pragma once

#include <span>

#include "cuda/jobs/jobs.h"
#include "cuda/joint.h"

namespace jaxggml::cuda {

inline constexpr uint32_t kMostRank = 64;
inline constexpr uint32_t kSlab = 16, kGroupColumns = 32;
inline constexpr uint32_t kLowRankTileJobs = 16;

struct LowRankTerm {
  SortedJobs jobs;
  JobRows x;
  Norm norm;             // Of `x`. Only for a few jobs.
  InputFloats down, up;  // [experts, rank, x's columns] and [experts, columns, rank]
  uint32_t rank, columns;
  Residual residual;
  OutputFloats out;
};

// The terms share one launch, and have equally many jobs.
void add_for_few_jobs(std::span<const LowRankTerm> terms, const Queue& queue);

// A factor, and where it goes as bfloat16 in the order of `mma`'s registers:
// [experts][groups][2 * slabs][32 lanes][16 bytes].
struct PackedFactor {
  InputFloats values;
  uint32_t columns;
  bool rank_is_last;  // In `values`.
  bool expands;       // Whether it multiplies the hidden values. Otherwise it gives them.
  uint8_t* packed;
};

// One, two or four.
constexpr uint32_t slabs_of(uint32_t rank) { return std::bit_ceil(ceil_div(rank, kSlab)); }

constexpr size_t packed_chunks(uint32_t columns, uint32_t rank) {
  return size_t{ceil_div(columns, kGroupColumns)} * 2 * slabs_of(rank) * 32;
}

struct FactorPacking {
  uint32_t experts, rank;
  PackedFactor factors[3];  // The last may have no values.
};

void pack_factors(const FactorPacking& packing, const Queue& queue);

// For many jobs. Each of the two results is optional.
struct LowRankTiles {
  SortedJobs jobs;
  JobRows x;
  const uint8_t *first, *second;
  uint32_t rank, columns;
  OutputFloats hidden, out;
  Residual residual;
};

void multiply_tiles(const LowRankTiles& tiles, const Queue& queue);

// out[i] = the sum of float32 parts[:, i], in their order.
struct PartSums {
  const float* parts;
  uint32_t count, size;
  OutputFloats out;
};

void add_parts(const PartSums& first, const PartSums& second, const Queue& queue);

}  // namespace jaxggml::cuda
