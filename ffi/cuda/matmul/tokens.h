// Assigns tokens to tiles. All the tokens of a tile are multiplied by the same matrix.
//
//   slot  A token's place in the order of the tiles. Its panels are kept there.
#pragma once

#include <span>

#include "core/problems.h"
#include "cuda/queue.h"

namespace jaxggml::cuda {

inline constexpr int kMostWidths = 8;

struct alignas(16) TokenTile {
  uint32_t matrix;
  uint32_t first_slot;
  uint32_t tokens;
  uint32_t first_job;  // Only without ids, when a tile's jobs are consecutive.
};

struct Slot {
  TokenTile tile;
  uint32_t in_tile;
  uint32_t job;

  JAXGGML_FN bool exists() const { return in_tile < tile.tokens; }
  JAXGGML_FN uint32_t number() const { return tile.first_slot + in_tile; }
};

// With ids, the tiles are known only on the device. The grouping kernel writes these tables.
struct Groups {
  // Without tokens if the job's id is out of range.
  struct alignas(16) Place {
    uint32_t matrix, first_slot, tokens, in_tile;
  };

  static constexpr size_t kJobBytes =
      kMostWidths * sizeof(TokenTile) + sizeof(Place) + sizeof(uint32_t);
  static constexpr size_t kFixedBytes = 256;  // The counts, and room to align what follows.

  uint32_t* counts = nullptr;  // [widths]
  TokenTile* tiles = nullptr;  // [widths][slots], of which the counts say how many are there.
  Place* places = nullptr;     // By job.
  uint32_t* jobs = nullptr;    // By slot.
};

// The tiles that one launch covers. Each counts under the narrowest of the kernel's widths that
// holds it, so an expert with few tokens costs little beside one with many.
struct TokenTiles {
  uint32_t size;
  uint32_t count;  // With ids, the most that there can be.
  uint32_t slots;
  uint32_t widest;  // The index of the width that holds `size` tokens.
  Groups groups;

  // Without ids, tiles are numbered through all matrices, and each counts as if it were full.
  uint32_t first;
  uint32_t matrix_tokens;
  FastDivisor per_matrix;

  // Some of the tiles, without ids.
  TokenTiles part(uint32_t start, uint32_t tiles) const {
    return {size, tiles, tiles * size, widest, {}, start, matrix_tokens, per_matrix};
  }

  JAXGGML_FN bool routed() const { return groups.counts; }

  JAXGGML_FN uint32_t count_of(uint32_t width) const {
    return routed() ? groups.counts[width] : width == widest ? count : 0;
  }

  JAXGGML_FN TokenTile in_order(uint32_t i) const {
    const auto [matrix, in_matrix] = per_matrix.divmod(first + i);
    const uint32_t start = in_matrix * size, left = matrix_tokens - start;
    return {matrix, i * size, left < size ? left : size, matrix * matrix_tokens + start};
  }

  JAXGGML_FN TokenTile at(uint32_t width, uint32_t i) const {
    return routed() ? groups.tiles[uint64_t{width} * slots + i] : in_order(i);
  }

  // The i-th slot or, with ids, the i-th job's.
  JAXGGML_FN Slot slot(uint32_t i) const {
    if (routed()) {
      const Groups::Place own = groups.places[i];
      return {{own.matrix, own.first_slot, own.tokens}, own.in_tile, i};
    }
    const TokenTile tile = in_order(i / size);
    return {tile, i - tile.first_slot, tile.first_job + i - tile.first_slot};
  }
};

// All of a product's tiles, of `size` tokens at most, for a kernel with these widths.
TokenTiles tiles_of(const Product& product, uint32_t size, std::span<const int> widths,
                    const Groups& groups = {});

// How many of the experts' tiles have more than `tokens` tokens, on average if the routing is even.
double likely_tiles(const Product& product, uint32_t size, uint32_t tokens = 0);

// Takes the tables for `jobs` jobs from the front of the workspace.
Groups take_groups(Workspace& workspace, uint32_t jobs);

// Writes the tables, and zeros for the jobs that have no matrix.
void group(const Product& product, const TokenTiles& tiles, std::span<const int> widths,
           int multiprocessors, const Queue& queue);

}  // namespace jaxggml::cuda
