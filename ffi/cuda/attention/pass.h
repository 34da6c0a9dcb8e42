// The contract between the attention kernels and the host code that plans their launches.
//
//   row          One query of a cache head. They are ordered by token, then by query head.
//   step         The positions that are multiplied at a time. It starts at a multiple of its size.
//   block group  The thread blocks that take the same steps: one for each head and tile of rows.
//   pool         Sequences whose live steps are laid end to end, then divided evenly among the
//                block groups.
//   split        The steps that one block group takes of one sequence, as in split-KV.
//   partial      A row's state after a split that is not its whole sequence, for the merge kernel.
//   round        The sequences and heads of one launch.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "core/attention.h"
#include "cuda/card.h"
#include "cuda/factors.h"
#include "cuda/ring.h"

namespace jaxggml::cuda {

inline constexpr uint32_t kFewestSteps = 4;  // The least work worth giving a block group.

struct Round {
  uint32_t first_sequence, end_sequence;
  uint32_t first_head;
  FastDivisor heads;
};

// A partial is a Softmax, padded to 16 bytes, then the weighted sum of the values.
inline constexpr uint32_t kPartialHeadFloats = 4;
inline constexpr uint32_t kMergeColumns = 32;  // What a warp merges at a time.

constexpr uint32_t partial_floats(uint32_t columns) {
  return kPartialHeadFloats + round_up(columns, kMergeColumns);
}

// A launch has blockIdx.x for the head and the tile of rows, y for the block group and z for the
// pool.
struct AttentionPass : Attention {
  Round round;
  FastDivisor query_heads;  // Of each cache head.
  uint32_t rows;
  uint32_t pool_sequences;
  FastDivisor block_groups;
  uint32_t step_log2;
  float* partials;

  JAXGGML_FN Query query_at(uint32_t sequence, uint32_t head, uint32_t row) const {
    const auto [token, in_group] = query_heads.divmod(row);
    return {sequence, token, head * query_heads.count + in_group};
  }

  JAXGGML_FN int32_t token_of(uint32_t row) const { return query_heads.divmod(row).quotient; }
};

// How rows get from a slot to the instructions that multiply them.
enum class Route {
  kInPlace,
  kUnpacked,   // Through a tile of floats in shared memory.
  kFragments,  // Straight to registers. For keys in blocks or FP8, in whole tiles of 128 columns.
};

// How a warp brings a step of keys or values, as the cache holds them, to its slot.
struct CacheSlot {
  uint32_t offset;
  uint32_t pitch;
  uint32_t chunks;  // Of 16 bytes, that cover a row wherever it starts.
  // A sweep is one copy by each lane. It covers whole rows, unless they are too long for that.
  FastDivisor sweep_chunks;
  uint32_t sweep_rows;
  uint32_t sweep_pitch;
  uint64_t sweep_bytes;  // In the cache, as are the next two.
  uint64_t step_bytes;
  uint32_t piece_bytes;
  uint32_t format;   // Its place in kCacheTypes.
  uint32_t factors;  // The offset of the rows' factors, if the cache has a scale.
  Route route;
  Factors type;  // What the tensor cores multiply.
};

// A warp's own part of shared memory.
struct WarpArea {
  CacheSlot k, v;
  uint32_t unpacked;
  uint32_t bytes;
};

// A warp unpacks a tile at a time, and each lane one piece of it.
inline constexpr uint32_t kPieceValues = 64;
inline constexpr uint32_t kUnpackedValues = 32 * kPieceValues;

// An odd count of 16-byte chunks keeps neighbouring rows on different banks.
constexpr uint32_t padded_pitch(uint32_t bytes) { return 16 * (ceil_div(bytes, 16u) | 1); }

// The streaming kernel's shared memory has a RowState for each row, the queries, two barriers for
// each warp, and the areas.
struct StreamPass : AttentionPass {
  WarpArea area;
  uint32_t query_pitch;
  uint32_t barriers;
  uint32_t areas;
  // For box copies. Their axes are the cells, then the heads and their bytes if those are multiples
  // of 16, or else one head with the bytes of all.
  CUtensorMap key_boxes, value_boxes;
};

inline constexpr uint32_t kRowStateBytes = 48;

struct StreamKernel {
  const void* function;
  uint32_t rows;
  uint32_t columns;  // Of the values, at most.
  uint32_t step;
  uint32_t most_warps;
  uint32_t value_bytes;  // Of the queries and of what is unpacked.
  bool box_copies;
};

StreamKernel stream_kernel(const AttentionPass& pass, bool box_copies);

// A round's keys or values as the tiled kernel reads them: for each sequence and head,
// [panels][positions][64 halves], with the 16-byte chunks of each position swizzled.
struct Packed {
  uint8_t* data;
  uint32_t panels;
};

inline constexpr uint32_t kPanelColumns = 64;
inline constexpr uint32_t kPanelRowBytes = 128;
inline constexpr uint32_t kPackStep = 16;
inline constexpr uint32_t kPackWarps = 4;
inline constexpr uint32_t kTiledRows = 128;
inline constexpr uint32_t kTiledThreads = 384;
inline constexpr uint32_t kMostTiledStep = 128;

// The tiled kernel's shared memory has the queries, the two rings and their barriers.
struct TiledPass : AttentionPass {
  WarpArea area;  // For pack.
  Packed keys, values;
  uint32_t packed_positions;
  RingShape key_ring, value_ring;
  uint32_t barriers;

  JAXGGML_FN uint8_t* packed_at(const Packed& packed, uint32_t sequence, uint32_t head,
                                uint32_t panel, uint32_t position) const {
    const uint64_t line =
        (sequence - round.first_sequence) * round.heads.count + head - round.first_head;
    return packed.data +
           ((line * packed.panels + panel) * packed_positions + position) * kPanelRowBytes;
  }
};

struct TiledShape {
  uint32_t key_columns, value_columns;
};

inline constexpr TiledShape kTiledShapes[] = {{64, 64}, {128, 128}, {192, 128}, {256, 256}};

struct TiledKernel {
  const void* function;
  uint32_t step;
};

TiledKernel tiled_kernel(uint32_t shape, Factors keys, bool wgmma);

void pack_cache(const TiledPass& pass, const Card& card, cudaStream_t stream);
void merge_partials(const AttentionPass& pass, bool early, cudaStream_t stream);

}  // namespace jaxggml::cuda
