// The contract between the matvec kernel and the host code that plans its launches.
//
//   span  The values that one thread decodes at a time: a block, two small blocks, or 16 bytes.
//   tile  The bytes that one warp fetches at a time: a few whole rows, or a piece of a long one.
//         Either way it is one contiguous range, so any format streams at full width.
//   pass  One launch. It covers all columns, unless their activations overflow shared memory.
#pragma once

#include "core/problems.h"
#include "cuda/queue.h"

namespace jaxggml::cuda {

inline constexpr int kMatvecMaxWarps = 16;
inline constexpr int kMatvecMaxStages = 2;

inline constexpr int kMostJoinedPasses = 4;

// Shared memory holds the barriers, each warp's sum of squares, the codebook, the staged
// activations, then the tiles' slots.
inline constexpr int kMatvecBarrierBytes = kMatvecMaxWarps * kMatvecMaxStages * 8;
inline constexpr int kMatvecHeadBytes = kMatvecBarrierBytes + 128;

// The next product's weights, of which each warp brings a stretch to the L2 cache.
struct Lookahead {
  const uint8_t* data;
  uint32_t pitch;
  uint32_t bytes;  // May be zero.
};

// Whatever the host can work out is here, because every instruction before the first copy is time
// in which memory stands idle.
struct MatvecPass {
  const uint8_t*
      weights[2];         // In the order that a row's tiles take: the gate's, if any, then up's.
  uint64_t matrix_bytes;  // From one to the next.
  uint64_t buffer_bytes;
  uint32_t matrices;  // 2 with a gate, which then has the same format.

  uint32_t first_column;
  uint32_t columns;
  uint32_t first_byte;  // Of `first_column`, within a row.

  uint32_t tile_rows_log2;  // The lanes of a warp are divided among a tile's rows.
  uint32_t row_groups;      // Sets of that many rows in a matrix.
  uint32_t group_bytes;
  uint32_t pieces;  // Tiles per row group and matrix. Above 1, a group has one row.
  uint32_t piece_spans;
  uint32_t piece_bytes;
  uint32_t last_piece_bytes;

  uint32_t stages;  // Slots per warp.
  uint32_t slot_bytes;
  uint32_t slots_offset;
  bool bulk_copies;
  Start start;
  uint32_t stages_ahead;  // The slots that are filled before the wait for the kernel before.
  uint32_t slices;        // Thread blocks per job.
  Lookahead lookahead;

  Product product;

  // For products that take several passes. Each is null or float32[jobs, rows].
  const float* earlier_sums;  // Of the columns before this pass.
  const float* gate_results;  // Of a gate that earlier passes multiplied.
  float* sums_out;            // Takes the plain sums, because more columns follow.
};

// Passes that share a launch. Their thread blocks follow each other in blockIdx.x.
struct JointPasses {
  uint32_t first_blocks[kMostJoinedPasses];
  FastDivisor slices[kMostJoinedPasses];
  MatvecPass passes[kMostJoinedPasses];
};

struct MatvecKernel {
  const void* function;
  int32_t span_values;
  int32_t span_bytes;
  int32_t staged_span_bytes;
  int32_t grid_bytes;
};

}  // namespace jaxggml::cuda
