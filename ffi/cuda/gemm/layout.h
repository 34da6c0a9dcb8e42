// How a product of the 8-bit GEMM uses its workspace. The weights come first: up's, then the
// gate's, each followed by its scales. Then come the groups, if there are ids, and the panels,
// their scales and the tokens' cells.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "cuda/format_sizes.h"
#include "cuda/gemm/pass.h"
#include "cuda/operations.h"

namespace jaxggml::cuda {

struct GemmLayout {
  static constexpr size_t kMostSlabBytes = 127 << 20;  // Of the tokens, and of the weights.
  static constexpr size_t kAlignment = 1024;

  explicit GemmLayout(const ProductSize& size) {
    const bool is_int8 = sizes_of(size.type).is_blocked();
    chunks = ceil_div<size_t>(size.columns, kChunkColumns);
    const size_t row_bytes = chunks * (kChunkColumns + is_int8 * sizeof(float));
    const size_t slot_bytes =
        row_bytes + sizeof(float) + sizeof(int32_t) + (size.used ? Groups::kJobBytes : 0);
    const size_t unit = size.used ? size.used : kGemmTileTokens;
    const size_t all =
        size.used ? size.jobs : size.matrices * round_up<size_t>(size.jobs / size.matrices, unit);
    slots = std::min(all, kMostSlabBytes / slot_bytes / unit * unit);

    const size_t stacks = size.gate_type ? 2 : 1, tile_rows = 2 * kHalfRows / stacks;
    const size_t tiles = ceil_div<size_t>(size.rows, tile_rows);
    const size_t most =
        is_int8 ? kMostSlabBytes / (size.matrices * 2 * kHalfRows * row_bytes) : tiles;
    if (!slots || !most) throw std::invalid_argument("these rows are too long for the 8-bit GEMM");
    rows = even_split_size(tiles, most) * tile_rows;
    stack_bytes = is_int8 ? round_up(size.matrices * rows * row_bytes, kAlignment) : 0;
    weight_bytes = stacks * stack_bytes;
    bytes = weight_bytes + slots * slot_bytes + Groups::kFixedBytes;
  }

  explicit GemmLayout(const Product& own)
      : GemmLayout(ProductSize{own.jobs, own.ids ? own.set_size.count : 0, own.up.count,
                               own.up.rows, own.up.columns, own.up.type,
                               own.gate.data ? std::optional(own.gate.type) : std::nullopt}) {}

  size_t chunks;
  size_t slots, rows;  // Of a slab.
  size_t stack_bytes, weight_bytes, bytes;
};

}  // namespace jaxggml::cuda
