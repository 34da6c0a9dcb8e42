// The contract between the small-batch kernel and the host code that plans its launches.
//
//   unit          16 rows of one matrix. With a gate, up's units and the gate's alternate.
//   thread group  The warps that multiply a unit together, one for each step of the block's split.
//   slice         A thread block's part of the rows.
//
// cuda/matmul/pass.h defines step, fragment, panel and split.
#pragma once

#include "cuda/matmul/pass.h"
#include "cuda/queue.h"

namespace jaxggml::cuda {

inline constexpr int kSmallBatchTokens = 8;
inline constexpr int kSmallBatchWidths[] = {kSmallBatchTokens};
inline constexpr int kSmallBatchMostWarps = 16;
inline constexpr int kUnitRows = 16;
inline constexpr int kUnitSumBytes = kUnitRows * kSmallBatchTokens * sizeof(float);
// A warp's scratch takes its activations, and later the sums of a batch of units.
inline constexpr int kSmallBatchLeastScratch = 4096;
inline constexpr int kSmallBatchMostSlots = 6;
inline constexpr int kSmallBatchBarrierBytes = kSmallBatchMostWarps * kSmallBatchMostSlots * 16;

// With ids, a word for each warp, two for each job and one for each matrix; then the 16-bit jobs of
// a tile for each matrix and each warp.
inline uint32_t small_batch_table_bytes(const Product& product) {
  const uint32_t owners = kSmallBatchMostWarps + product.up.count,
                 jobs = round_up(product.jobs, 32u);
  return product.ids ? 4 * (owners + 2 * jobs) + 2 * kSmallBatchTokens * owners : 0;
}

enum class SmallBatchCopies : uint8_t {
  kChunks,  // Each warp fetches its step of a unit, 16 bytes to a lane.
  kBoxes,   // The TMA does that, if rows are multiples of 16 bytes.
  kUnits,   // If not, it can still fetch a thread group's whole unit, which is one range.
};

// Shared memory holds the barriers, the codebook, each warp's scratch, the slots, then the tables.
struct SmallBatchPass {
  TokenTiles tiles;
  FastDivisor splits;
  FastDivisor thread_group_warps;
  uint32_t thread_groups;
  uint32_t steps;
  FastDivisor slices;          // Of all tiles with ids, and otherwise of each.
  uint32_t thread_group_step;  // In row groups: from one thread group to the next,
  FastDivisor group_step;      // and from one of a thread group's units to its next.
  uint32_t row_groups;         // Sets of 16 rows in a matrix.
  FastDivisor tile_groups;     // With ids: `row_groups`, plus the cost of changing tile.
  uint32_t gated;              // 0 or 1.

  uint32_t batch_log2;
  uint32_t scratch_bytes;
  uint32_t tables_offset;
  uint32_t slots_offset;
  uint32_t slots;  // For each warp or, with kUnits, each thread group.
  uint32_t slot_bytes;
  uint32_t row_pitch;
  uint32_t row_chunks;  // The 16-byte chunks that cover a row's part of a step.
  SmallBatchCopies copies;
  Start start;

  Product product;
  PartialSums sums[2];   // Up's and the gate's. Without data, the pass writes the results itself.
  CUtensorMap boxes[2];  // Likewise.
};

// A slice's rows in one tile.
struct SmallBatchRange {
  uint32_t matrix, tokens;
  uint32_t job, sums_row;  // Of token `lane % 8`. If there is none, the job is the last token's.
  uint32_t first_group, end_group;
};

// One warp's part of such a range.
struct SmallBatchWork : SmallBatchRange {
  uint32_t step;
  uint32_t group_step;
  uint32_t units;
  uint32_t gated;

  JAXGGML_FN uint32_t group_of(uint32_t unit) const {
    return first_group + (unit >> gated) * group_step;
  }
};

struct SmallBatchKernel {
  const void* function;
  const void* routed_function;
  int32_t step_values;
  int32_t step_bytes;
  int32_t fragment_values;
  int32_t grid_bytes;
};

}  // namespace jaxggml::cuda
