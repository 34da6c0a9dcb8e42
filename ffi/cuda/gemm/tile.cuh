// The order of the GEMM's tiles, and the scales that a thread needs for its sums.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/gemm/pass.h"

namespace jaxggml::cuda {

struct GemmTile : TokenTile {
  const GemmPart& part;
  uint32_t row;  // Of the first half, within the slab.

  // Among the part's `halves`.
  JAXGGML_FN uint32_t byte_row(int half) const {
    return matrix * part.halves[half].pitch_rows + row + half * part.second_half;
  }
};

// Thread blocks are persistent. Those that run together cover a strip of a few token tiles, so that
// both operands stay in the L2 cache. `work` also gets the block's number within its tile.
template <uint32_t kTileBlocks>
JAXGGML_FN void for_each_tile(const GemmPass& pass, auto work) {
  const uint32_t token_tiles = pass.tiles.count_of(0);
#pragma unroll 1
  for (uint32_t i = blockIdx.x; i < kTileBlocks * token_tiles * pass.row_tiles; i += gridDim.x) {
    const auto [strip, in_strip] = pass.strip_tiles.divmod(i / kTileBlocks);
    const uint32_t first = strip * pass.strip.count,
                   size = min(token_tiles - first, pass.strip.count);
    const uint32_t rows = in_strip / size, index = part_of(pass.first_row_tiles, rows);
    const GemmPart& part = pass.parts[index];
    work(GemmTile{pass.tiles.at(0, first + in_strip % size), part,
                  (rows - pass.first_row_tiles[index]) * (kHalfRows + part.second_half)},
         i % kTileBlocks);
  }
}

// Of 16 tokens, lane 4g + t has g and g + 8. Of a group, it has four rows.
using Four = Values<float, 4>;

template <class T>
struct GroupSums {
  JAXGGML_FN T& at(int token, int row) { return values[row / 2 * 4 + 2 * token + row % 2]; }

  // Calls `change(sum, token, row)` for each.
  JAXGGML_FN void each(auto change) {
#pragma unroll
    for (int i = 0; i < 8; ++i) change(at(i / 4, i % 4), i / 4, i % 4);
  }

  T values[8];
};

// The sums of consecutive groups, in the order of the tensor cores' registers.
template <class T>
JAXGGML_FN T* flat(GroupSums<T>* groups) {
  return reinterpret_cast<T*>(groups);
}

// A thread's token, counted within the tile. Past the tile's end it is the last one.
JAXGGML_FN uint32_t token_of(const TokenTile& tile, uint32_t first, int token) {
  return min(first + threadIdx.x % 32 / 4 + 8 * token, tile.tokens - 1);
}

// For int8: those of a thread's two tokens, in one chunk.
struct ChunkScales {
  JAXGGML_FN ChunkScales(const GemmPass& pass, const TokenTile& tile, uint32_t first_token,
                         uint32_t chunk) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      tokens[i] = pass.chunk_scales[chunk * pass.tiles.slots + tile.first_slot +
                                    token_of(tile, first_token, i)];
  }

  JAXGGML_FN void add(GroupSums<float>& sums, GroupSums<int>& products, Four rows) const {
    sums.each([&](float& sum, int token, int row) {
      sum = fmaf(products.at(token, row) * rows[row], tokens[token], sum);
    });
  }

  float tokens[2];
};

// For FP8: the weights' scale for one panel of a half, if they have one for each 128 by 128.
JAXGGML_FN float tile_scale(const GemmTile& tile, int half, uint32_t row, uint32_t panel) {
  const Stack& stack = tile.part.stack(half);
  const float* scales = stack.scale.tiles_of_row(tile.matrix, min(row, stack.rows - 1));
  return scales && panel < uint32_t(stack.scale.columns) ? scales[panel] : 1;
}

}  // namespace jaxggml::cuda
