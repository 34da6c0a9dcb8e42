// The contract between the tiled kernel and the host code that plans its launches.
//
//   tile          The results that a thread block sums at a time: 128 rows of weights by some
//                 tokens. With a gate in the same format, half of those rows are the gate's.
//   step          The columns that a warp decodes at a time: 256 for block formats.
//   fragment      The consecutive columns that go to one of the four threads that hold a row.
//   panel         128 bytes of each of a tile's tokens, with the columns reordered to match the
//                 fragments.
//   thread group  Eight warps that cover a tile's rows. Several groups take alternate steps.
//   stage         One step for each thread group: what a thread block fetches at a time.
//   split         A range of stages (split-K). A tile's splits run at once, and the finish kernel
//                 adds them.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <span>

#include "cuda/matmul/tokens.h"
#include "cuda/ring.h"

namespace jaxggml::cuda {

inline constexpr int kTileRows = 128;
inline constexpr int kThreadGroupWarps = 8;
inline constexpr int kLoaderWarps = 4;
inline constexpr uint32_t kMostNarrowTokens = 32;
inline constexpr int kPanelBytes = 128;
inline constexpr int kTileScaleBytes = 4 * sizeof(float);  // For each slot of weights.

// The activations as the tensor cores read them: for each tile, [panels][its tokens][128 bytes].
struct Panels {
  uint8_t* data;
  float* token_scales;  // By slot, for FP8 alone.
  uint32_t per_tile;
  // For bfloat16 alone, these give the order of the columns; see panels.cuh.
  uint32_t fragment_values;
  bool interleaved;

  JAXGGML_FN uint8_t* at(const TokenTile& tile, uint32_t panel) const {
    return data +
           (uint64_t{tile.first_slot} * per_tile + uint64_t{panel} * tile.tokens) * kPanelBytes;
  }
};

// The plain sums of one matrix: float32[splits][slots or, with ids, jobs][rows].
struct PartialSums {
  float* data;
  uint32_t splits;
  uint64_t split_floats;
};

// Offsets in shared memory, which starts with the panels' ring.
struct SharedLayout {
  RingShape weights;
  RingShape panels;
  FastDivisor row_chunks;  // The 16-byte chunks that cover a row's part of a stage.
  uint32_t row_pitch;
  uint32_t grid;
  uint32_t scratch;
  uint32_t barriers;
  uint32_t tile_scales;
  uint32_t bytes;
};

// The first fields are all that it takes to request the first weights.
struct MatmulPass {
  TokenTiles tiles;
  FastDivisor splits;
  FastDivisor band;           // The token tiles in a band.
  FastDivisor band_items;     // The tiles in a band.
  uint32_t token_tile_items;  // Splits of tiles. This and `band_items` count clusters.
  uint32_t cluster;           // 2 if neighbouring row tiles share their copies of the panels.
  uint32_t stages;
  uint32_t split_stages;
  uint32_t matrix_rows;
  uint32_t tile_rows;  // Of each matrix: half of kTileRows with a gate.

  uint32_t box_rows;
  uint32_t stages_in_flight;
  bool bulk_copies;  // Whether the TMA fetches the panels,
  bool box_copies;   // and the weights.
  bool read_once;    // Whether each weight is fetched by one item alone.
  SharedLayout shared;

  Panels panels;
  PartialSums sums[2];  // Up's and the gate's. Without data, the pass writes the results itself.
  Panels next;          // With data, a GLU's results go here, for a product with the same tiles.
  Product product;
  CUtensorMap boxes[2];  // A slot takes boxes from the two in turn: up's, then the gate's or up's.
};

struct MatmulKernel {
  const void* function;
  std::span<const int> widths;  // The sizes of tile that it has loops for, in rising order.
  int32_t threads;
  int32_t stage_values;
  int32_t stage_bytes;  // In one row.
  int32_t stage_panels;
  int32_t slot_panels;
  int32_t fragment_values;
  int32_t grid_bytes;
  int32_t scratch_bytes;
  int32_t thread_groups;
  bool warpgroups;  // Whether it uses `wgmma`,
  bool in_place;    // and whether that reads the weights from shared memory.
};

struct MatmulKernels {
  // Up to a narrow kernel's widest tile, decoding and memory set the time.
  struct ByWidth {
    MatmulKernel narrow, wide;
  };
  ByWidth any, hopper;
};

// For FP8 weights and activations.
MatmulKernels fp8_matmul_kernels();

// Writes the panels.
struct Packing {
  Product product;
  Fp8Activations fp8;  // Counts if the panels have token scales.
  TokenTiles tiles;
  Panels panels;

  // The jobs that have the same row of activations, which is read once for all of them.
  constexpr uint32_t sharers() const { return product.input_per_set ? product.set_size.count : 1; }
};

void pack(const Packing& packing, bool early, cudaStream_t stream);

}  // namespace jaxggml::cuda
