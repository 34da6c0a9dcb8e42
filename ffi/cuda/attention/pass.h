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
//   piece        Some tokens of a ragged sequence, few enough for one tile of rows. The kernels
//                take each piece for a sequence, which reads the cache of its *owner*.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "core/attention.h"
#include "cuda/card.h"
#include "cuda/factors.h"
#include "cuda/panel.h"
#include "cuda/ring.h"

namespace jaxggml::cuda {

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
  uint32_t stretch_log2;  // A pool has at most 32 stretches, each of at least 32 sequences.
  FastDivisor block_groups;
  uint32_t step_log2;
  uint32_t fewest_steps = 4;  // The least work worth giving a block group.
  float* partials;
  // For pieces, of which only the device knows how many there are. `sequences` is a bound on that.
  const int32_t* owners;
  const uint32_t* pieces;

  JAXGGML_FN uint32_t owner_of(uint32_t sequence) const {
    return ragged ? owners[sequence] : sequence;
  }

  // Those that have results. A piece's further rows belong to other tokens.
  JAXGGML_FN uint32_t rows_of(const Window& window) const {
    return ragged ? window.tokens * query_heads.count : rows;
  }

  JAXGGML_FN Query query_at(uint32_t sequence, uint32_t head, uint32_t row) const {
    const auto [token, in_group] = query_heads.divmod(row);
    return query_of(sequence, token, head * query_heads.count + in_group);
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

// A page holds whole runs of this many positions, which one warp unpacks at a time.
inline constexpr uint32_t kPackStep = 16;
inline constexpr uint32_t kPackWarps = 4;
inline constexpr uint32_t kRowWarps = 8;
inline constexpr uint32_t kLoaderThreads = 32 * kPackWarps;
inline constexpr uint32_t kTiledThreads = 32 * kRowWarps + kLoaderThreads;
inline constexpr uint32_t kMostTiledStep = 128;

// For the warps of a wide shape to trade parts of their scores: eight floats for each thread.
inline constexpr uint32_t kTradedBytes = 32 * kRowWarps * 8 * sizeof(float);

// A tiled kernel's shared memory has the queries, the rings' slots, their barriers, a factor for
// each query, and any traded scores.
struct TiledPass : AttentionPass {
  WarpArea area;  // Of a warp that unpacks.
  uint32_t barriers, query_factors, traded;
};

// For the tiled kernel that reads the cache itself. A slot has a step's keys, then its values
// unless they are latent. If the loader warps unpack, their areas come last in shared memory.
struct DirectPass : TiledPass {
  RingShape ring;
  uint32_t areas;
  bool unpacks;
  Start start;
  // With `wgmma`, unless it unpacks. A box is one panel of a run of kPackStep positions.
  CUtensorMap key_boxes, value_boxes;
};

// For the one that reads a packed copy.
struct PackedPass : TiledPass {
  Packed keys, values;
  uint32_t packed_positions;
  RingShape key_ring, value_ring;

  JAXGGML_FN uint8_t* packed_at(const Packed& packed, uint32_t sequence, uint32_t head,
                                uint32_t panel, uint32_t position) const {
    const uint64_t line =
        (sequence - round.first_sequence) * round.heads.count + head - round.first_head;
    return packed.data +
           ((line * packed.panels + panel) * packed_positions + position) * kPanelRowBytes;
  }
};

// Heads are padded to one of these.
struct TiledShape {
  uint32_t key_columns, value_columns;
  bool latent = false;

  // A thread has registers for 256 columns of two rows. So with more, two warps take the same rows.
  // Each multiplies half of the keys' columns, and weighs half of the values.
  constexpr bool is_wide() const { return value_columns > 256; }
  constexpr uint32_t rows() const { return 16 * kRowWarps / (is_wide() ? 2 : 1); }
  constexpr uint32_t query_bytes() const { return 2 * rows() * key_columns; }
  constexpr uint32_t position_bytes() const {
    return 2 * (key_columns + (latent ? 0 : value_columns));
  }
};

inline constexpr TiledShape kTiledShapes[] = {{64, 64},   {128, 128}, {192, 128},
                                              {256, 256}, {512, 512}, {576, 512, true}};

struct TiledKernel {
  const void* function;
  uint32_t step;
};

// `shape` is a place in kTiledShapes. The packed values are always bfloat16.
TiledKernel packed_kernel(uint32_t shape, Factors keys, bool wgmma);
TiledKernel direct_kernel(uint32_t shape, Factors both, bool wgmma);

void pack_cache(const PackedPass& pass, const Card& card, cudaStream_t stream);
void merge_partials(const AttentionPass& pass, const Card& card, cudaStream_t stream);

// The pieces for one kernel, with an entry for each in every array.
struct PieceList {
  uint32_t tokens;  // Of a piece, at most.
  uint32_t capacity;
  uint32_t* count;
  int32_t *owners, *starts, *lengths, *q_offsets, *kv_lengths;
};

struct Cutting : Attention {
  PieceList streamed, tiled;
  uint32_t most_streamed_tokens;  // Of a sequence.
};

// Fills the lists, and writes the padding's results.
void cut_into_pieces(const Cutting& cutting, const Card& card, const Queue& queue);

}  // namespace jaxggml::cuda
