// Decides how the tiled kernel divides its work and its memory.
#pragma once

#include <span>

#include "cuda/card.h"
#include "cuda/matmul/pass.h"
#include "cuda/operations.h"

namespace jaxggml::cuda {

inline constexpr int kFewestTileTokens = 8;
inline constexpr int kMostSplits = 16;

// What one launch multiplies: a whole product, or one of two matrices in different formats.
struct Part {
  Product product;
  MatmulKernel kernel;
};

struct Tiling {
  uint32_t tile_tokens = 0;
  uint32_t splits = 0;       // At most: a short row has fewer stages.
  uint32_t slab_tiles = 0;   // The token tiles that the workspace holds at once: with ids, all.
  double cycles = INFINITY;  // An estimate; infinite if nothing fits.
};

// `tile_tokens` is 0 if any size will do.
Tiling choose_tiling(std::span<const Part> parts, size_t workspace_bytes, const Card& card,
                     uint32_t tile_tokens = 0);

struct MatmulLaunch {
  MatmulPass pass;  // Without its workspace.
  LaunchShape shape;
};

MatmulLaunch plan_matmul(const Part& part, const TokenTiles& tiles, uint32_t splits,
                         const Card& card);

}  // namespace jaxggml::cuda
