// The contract between the 8-bit GEMM and the host code that plans its launches.
//
//   chunk  256 columns. In int8, each row and each token has a scale of its own for every chunk.
//   half   128 rows of weights: up's or the gate's, or without a gate either half of 256.
//   tile   The results of two halves and up to 256 tokens. Several thread blocks share it.
//   band   32 rows, of which a thread has eight. RowOrder says which.
//   group  Half of a band, of which a thread has four consecutive rows.
//   slab   The rows, or the tokens, that the workspace holds at once.
//   part   One product's share of a launch. All parts have the same activations.
//
// The activations are panels, as in cuda/matmul/pass.h. A chunk is two of them.
#pragma once

#include "core/rope_store.h"
#include "cuda/joint.h"
#include "cuda/matmul/pass.h"

namespace jaxggml::cuda {

inline constexpr uint32_t kChunkColumns = 256, kChunkPanels = kChunkColumns / kPanelBytes;
inline constexpr uint32_t kHalfRows = 128;
inline constexpr uint32_t kBandRows = 32, kGroupRows = 16;
inline constexpr uint32_t kGemmTileTokens = 256;

// A slab of each matrix of a stack, with a byte for each value.
struct ByteRows {
  uint8_t* data;
  uint32_t row_bytes;
  uint32_t pitch_rows;  // From one matrix to the next.
  uint32_t rows;        // Of all matrices together.
  float* scales;        // [chunks][rows], for int8 alone.
};

// Stores hold up the tensor cores, and are quickest if four lanes fill 64 consecutive bytes. So a
// band's rows enter the tensor cores in an order that suits the results' type.
struct RowOrder {
  uint32_t lane_rows;     // From one of those lanes' first row to the next one's,
  uint32_t second_group;  // and from its first group to its second.
  uint32_t period_log2;   // The order repeats after so many rows.

  static RowOrder of(FloatType results) {
    return results == FloatType::kF32 ? RowOrder{4, 16, 4} : RowOrder{8, 4, 5};
  }

  // The first of a lane's rows in that group.
  JAXGGML_FN uint32_t row_of(uint32_t lane, uint32_t group) const {
    return group / 2 * kBandRows + group % 2 * second_group + lane % 4 * lane_rows;
  }
};

// What rope_store does to a product's results before it writes them. All of a head's columns turn,
// or none.
struct HeadWork {
  uint32_t columns;  // Of a head: 64 or 128. With 0, there is nothing to do.
  Norm norm;
  Rotation rotation;
};

struct GemmPart {
  CUtensorMap boxes[2];  // Of `halves`, for the TMA.
  ByteRows halves[2];    // Up's, then the gate's or up's again.
  uint32_t second_half;  // From the first half's row to the second's: 0 with a gate.
  uint32_t first_row;    // Of the slab.
  RowOrder order;
  Product product;
  // By slot: the row of `product.out`, or -1 for none. Without them, it is the job's own.
  const int32_t* destinations;
  HeadWork heads;

  JAXGGML_FN const Stack& stack(int half) const {
    return half && !second_half ? product.gate : product.up;
  }
};

struct GemmPass {
  TokenTiles tiles;
  uint32_t first_row_tiles[kMostJoinedProducts];
  FastDivisor strip;        // The token tiles that take their rows together,
  FastDivisor strip_tiles;  // and all their tiles.
  uint32_t row_tiles;
  uint32_t chunks;
  Panels panels;
  const float* chunk_scales;  // [chunks][slots], for int8 alone.
  GemmPart parts[kMostJoinedProducts];
};

enum class Bytes { kInt8, kFp8, kTiledFp8 };  // The last has a scale for each 128 by 128 weights.

struct GemmKernel {
  const void* function;
  int threads;
  int shared_bytes;
  uint32_t tile_blocks;  // The thread blocks of a tile,
  uint32_t cluster;      // and of a cluster.
};

GemmKernel wgmma_gemm_kernel(Bytes bytes);
GemmKernel mma_gemm_kernel(Bytes bytes);

struct TokenRounding : Packing {
  float* chunk_scales;
  // If there are `cells`, they get each token's place in the caches of `store`.
  int32_t* cells;
  RopeStore store;
};

// Rotates the activations, and writes them as panels of int8. With a norm, its factor is the
// token's scale. With `experts`, the activations are their sum, which it first writes.
void round_activations(const TokenRounding& rounding, const ExpertBlock* experts,
                       const Queue& queue);

// The rows of each matrix from `first_row` on, as many as `to` holds.
struct WeightSlab {
  Stack from;
  uint32_t first_row;
  ByteRows to;
};

// Decodes blocks, rotates them in the same way, and writes them as int8. Right after
// `round_activations`, which lets it start only when all earlier kernels have ended, it can run
// `beside` that kernel.
void round_weights(std::span<const WeightSlab> slabs, bool beside, const Queue& queue);

}  // namespace jaxggml::cuda
