// The contract between the tiled kernel and the host code that plans its launches.
//
//   tile   The results that a thread block sums at a time: 128 rows of weights by some tokens.
//          With a gate in the same format, half of those rows are the gate's.
//   step   The columns that a warp decodes at a time: 256 for block formats.
//   share  The consecutive columns that go to one of the four threads that hold a row.
//   panel  128 bytes of each of a tile's tokens, in the order that the shares put the columns in.
//   team   Eight warps that cover a tile's rows. Several teams take alternate steps.
//   stage  One step for each team: what a thread block fetches at a time.
//   split  A range of stages. A tile's splits run at once, and the finish kernel adds them.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <span>

#include "core/problems.h"

namespace jaxggml::cuda {

inline constexpr int kTileRows = 128;
inline constexpr int kTeamWarps = 8;
inline constexpr int kLoaderWarps = 4;
inline constexpr int kPanelBytes = 128;
inline constexpr int kMostSlots = 8;  // In each of the two rings.
inline constexpr int kRingBarrierBytes = 2 * 8 * kMostSlots;
inline constexpr int kTileScaleBytes = 4 * sizeof(float);  // For each slot of weights.

// A count, and the means to divide by it quickly.
struct Radix {
  struct Digits {
    uint32_t high, low;
  };

  Radix(uint32_t count = 1) : divisor(count), count(count) {}

  JAXGGML_FN Digits split(uint32_t x) const {
    const uint32_t high = divisor.divide(x);
    return {high, x - high * count};
  }

  Divisor divisor;
  uint32_t count;
};

// The tiles of tokens that one launch covers, numbered through all matrices.
struct TokenTiles {
  uint32_t first;
  uint32_t count;
  uint32_t size;
  uint32_t matrix_tokens;
  Radix per_matrix;

  struct Tile {
    uint32_t matrix;
    uint32_t first_job;
    uint32_t tokens;
  };

  JAXGGML_FN Tile operator[](uint32_t i) const {
    const auto [matrix, in_matrix] = per_matrix.split(first + i);
    const uint32_t start = in_matrix * size, left = matrix_tokens - start;
    return {matrix, matrix * matrix_tokens + start, left < size ? left : size};
  }
};

// The activations as the tensor cores read them: [tiles][panels][tile size][128 bytes].
struct Panels {
  uint8_t* data;
  float* token_scales;  // [tiles][tile size], for FP8 alone.
  uint32_t per_tile;
};

// The plain sums of one matrix: float32[splits][tiles][tile size][rows].
struct PartialSums {
  float* data;
  uint32_t splits;
  uint64_t split_floats;
};

// A range of shared memory that is cut into slots.
struct RingShape {
  uint32_t offset;
  uint32_t slot_bytes;
  uint32_t slots;
};

// Offsets in shared memory, which starts with the panels' ring.
struct SharedLayout {
  RingShape weights;
  RingShape panels;
  Radix row_chunks;  // The 16-byte chunks that cover a row's part of a stage.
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
  Radix splits;
  Radix band;        // The token tiles in a band,
  Radix last_band;   // and in the last one.
  Radix band_items;  // The tiles in a band.
  uint32_t items;    // Splits of tiles. This and `band_items` count clusters, not thread blocks.
  uint32_t cluster;  // 2 if neighbouring row tiles share their copies of the panels.
  uint32_t stages;
  uint32_t split_stages;
  uint32_t matrix_rows;
  uint32_t tile_rows;  // Of each matrix: half of kTileRows with a gate.

  uint32_t box_rows;
  uint32_t stages_in_flight;
  bool bulk_copies;  // Whether the copy engine fetches the panels,
  bool box_copies;   // and the weights.
  bool read_once;    // Whether each weight is fetched by one item alone.
  SharedLayout shared;

  Panels panels;
  PartialSums sums[2];  // Up's and the gate's. Without data, the pass writes the results itself.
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
  int32_t share_values;
  int32_t grid_bytes;
  int32_t scratch_bytes;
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
  InputFloats x;
  Fp8Activations fp8;  // Counts if the panels have token scales.
  uint32_t columns;
  uint32_t share_values;
  bool interleaved;
  TokenTiles tiles;
  Panels panels;
};

// Adds partial sums in a fixed order, and applies the scales, biases and GLU.
struct Finishing {
  Product product;
  TokenTiles tiles;
  PartialSums sums[2];
};

void pack(const Packing& packing, cudaStream_t stream);
void finish(const Finishing& finishing, bool early, cudaStream_t stream);

}  // namespace jaxggml::cuda
