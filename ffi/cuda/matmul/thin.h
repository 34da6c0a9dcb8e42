// The contract between the thin kernel and the host code that plans its launches.
//
//   unit  16 rows of one matrix. With a gate, up's units and the gate's alternate.
//   crew  The warps that share a unit, one for each step of the thread block's split.
#pragma once

#include "cuda/matmul/pass.h"

namespace jaxggml::cuda {

inline constexpr int kThinTokens = 8;
inline constexpr int kThinMostWarps = 16;
inline constexpr int kUnitRows = 16;
// A warp's activations pass through this much shared memory, and later its sums.
inline constexpr int kThinScratchBytes = 4096;
inline constexpr int kThinMostSlots = 4;
inline constexpr int kThinBarrierBytes = kThinMostWarps * kThinMostSlots * 8;

// Shared memory holds the barriers, the codebook, each warp's scratch, then each warp's slots.
struct ThinPass {
  TokenTiles tiles;
  Radix splits;
  Radix crew_warps;
  uint32_t crews;
  uint32_t steps;
  uint32_t row_groups;  // Sets of 16 rows in a matrix.
  uint32_t gated;       // 0 or 1.

  uint32_t slots_offset;
  uint32_t slots;  // For each warp.
  uint32_t slot_bytes;
  uint32_t row_pitch;
  uint32_t row_chunks;  // The 16-byte chunks that cover a row's part of a step.
  bool box_copies;

  Product product;
  PartialSums sums[2];   // Up's and the gate's. Without data, the pass writes the results itself.
  CUtensorMap boxes[2];  // Likewise.
};

// What a warp works on.
struct ThinWork : TokenTiles::Tile {
  uint32_t token_tile, split, step;
  uint32_t first_group, group_step;
  uint32_t gated;

  JAXGGML_FN uint32_t group_of(uint32_t unit) const {
    return first_group + (unit >> gated) * group_step;
  }
};

struct ThinKernel {
  const void* function;
  int32_t step_values;
  int32_t step_bytes;
  int32_t grid_bytes;
};

}  // namespace jaxggml::cuda
