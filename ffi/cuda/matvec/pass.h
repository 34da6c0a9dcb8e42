// The contract between the matvec kernel and the host code that plans its launches.
//
//   span  The values that one thread decodes at a time: a block, two small blocks, or 16 bytes.
//   tile  The bytes that one warp fetches at a time: a few whole rows, or a piece of a long one.
//         Either way it is one contiguous range, so any format streams at full width.
//   batch The jobs that a thread block multiplies together: up to four tokens of one matrix.
//   pass  One launch. It covers all columns, unless their activations overflow shared memory.
#pragma once

#include <span>

#include "core/problems.h"
#include "cuda/queue.h"

namespace jaxggml::cuda {

inline constexpr int kMatvecMaxWarps = 16;
// As few as it can do with, so that the next kernel can start beside it if that is a small one.
constexpr int matvec_registers(int tokens) { return tokens == 1 ? 96 : tokens == 2 ? 112 : 128; }
inline constexpr int kMatvecMaxStages = 2;

inline constexpr int kRounderThreads = 128;

inline constexpr int kMostJoinedPasses = 4;
inline constexpr int kMostMatvecTokens = 4;

// On every card, one token's activations of this many columns fit shared memory.
inline constexpr int kOnePassColumns = 8192;
inline constexpr int kSquaredColumns = kOnePassColumns / 32;  // A warp stages so many at a time.

// Shared memory holds the barriers, each token's 32 sums of squares, the codebook, the staged
// activations, then the tiles' slots.
inline constexpr int kMatvecBarrierBytes = kMatvecMaxWarps * kMatvecMaxStages * 8;
inline constexpr int kMatvecHeadBytes =
    kMatvecBarrierBytes + kMostMatvecTokens * 32 * sizeof(float);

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

  FastDivisor set_batches;
  uint32_t token_spans;  // Staged, for each token.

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
  uint32_t slices;        // Thread blocks per batch.
  Lookahead lookahead;

  Product product;
  void* rounded;  // Null, or each job's staged activations, which an earlier kernel makes.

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
  const void* rounder;  // That earlier kernel, for several tokens.
  int32_t tokens;
  int32_t span_values;
  int32_t span_bytes;
  int32_t staged_span_bytes;
  int32_t grid_bytes;
  bool has_floats;
  bool is_slow_to_decode;
};

// Only blocks at the default precision have kernels for 2 or 4 tokens. Others give that for one.
MatvecKernel matvec_kernel(int32_t type, bool exact, int tokens);

// Defined for each count of tokens by joint.cu.in. It takes a JointPasses, whose products may
// have any formats, at the default precision.
template <int kTokens>
const void* joint_matvec_kernel(std::span<const Product> products);

}  // namespace jaxggml::cuda
