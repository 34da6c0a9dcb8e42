// The contract between the small-batch kernel and the host code that plans its launches.
//
//   part   One stack of weights: a product's, or its gate's. Each has thread blocks of its own.
//   split  The columns whose activations a thread block holds at a time: 1,024 for blocks, and
//          1,024 bytes of floats. The finish kernel adds the splits' sums.
//   unit   16 rows of one split, which a warp multiplies at a time.
//   task   All the units of one split, for one tile of tokens.
//
// A unit's sums start from zero, so a token's bits depend on nothing but its own activations.
#pragma once

#include <cuda.h>

#include "cuda/codebook.h"
#include "cuda/joint.h"
#include "cuda/matmul/tokens.h"
#include "cuda/queue.h"

namespace jaxggml::cuda {

inline constexpr int kSmallBatchWidths[] = {8, 16};  // The tokens of a tile.
inline constexpr int kSmallBatchMostWarps = 8;
inline constexpr int kSmallBatchRegisters = 176;  // The rest are the finish kernel's.
inline constexpr int kUnitRows = 16;

// A lane decodes a span of each of two rows, or as many floats.
inline constexpr int kSplitSpans = 4;
inline constexpr int kFloatSplitBytes = 1024;

// The staged activations are bfloat16. The padding puts the lanes' reads on different banks.
inline constexpr int kStagedSpanBytes = 2 * kSpanValues + 32;
inline constexpr int kStagedTokenBytes = kSplitSpans * kStagedSpanBytes + 16;

// Shared memory holds a barrier for each warp, the activations, the codebook, a slot for each warp,
// and then the experts' tables.
inline constexpr int kStagedOffset = 128;

constexpr uint32_t small_batch_grid_offset(int width) {
  return round_up(kStagedOffset + width * kStagedTokenBytes, 128);
}

// A word for each warp, two for each job and one for each matrix; then the 16-bit jobs of a tile
// for each matrix and each warp.
inline uint32_t expert_table_bytes(const Product& product, uint32_t width) {
  const uint32_t owners = kSmallBatchMostWarps + product.up.count,
                 jobs = round_up(product.jobs, 32u);
  return product.ids ? 4 * (owners + 2 * jobs) + 2 * width * owners : 0;
}

enum class SmallBatchCopies : uint8_t {
  kChunks,  // A warp fetches its unit, 16 bytes to a lane.
  kBoxes,   // The TMA does that, if rows are multiples of 16 bytes.
  kRange,   // If not, it can still fetch a unit of whole rows, which is one range.
};

struct SmallBatchPart {
  CUtensorMap boxes;
  FastDivisor blocks;  // Each takes an equal range of the units.
  FastDivisor task_units;
  FastDivisor splits;
  uint32_t split_columns;
  uint32_t split_bytes;
  uint32_t row_pitch;   // In a slot.
  uint32_t row_chunks;  // The 16-byte chunks that cover a row's part of a split.
  SharedCodebook codebook;
  SmallBatchCopies copies;
  Stack stack;
  float* sums;     // [splits][jobs][rows]
  float* squares;  // Null, or [splits][jobs] for the sums of the activations' squares.
};

struct SmallBatchPass {
  uint32_t first_blocks[kMostJoinedProducts];
  Start start;
  FastDivisor warps;
  uint32_t slots_offset;
  uint32_t slot_bytes;
  uint32_t tables_offset;
  TokenTiles tiles;
  Product product;  // For what all parts have in common: the jobs, their activations and any norm.
  SmallBatchPart parts[kMostJoinedProducts];
};

// Defined for each width by kernel.cu.in. It takes a SmallBatchPass.
template <int kWidth>
const void* small_batch_kernel();

}  // namespace jaxggml::cuda
