// Decides how the matmul kernel divides its work and its memory.
#pragma once

#include <span>

#include "cuda/card.h"
#include "cuda/matmul/thin.h"

namespace jaxggml::cuda {

// Stages are at most this wide, and the panels are padded to whole ones.
inline constexpr int kWidestStage = 512;
inline constexpr int kMostSplits = 16;

struct Tiling {
  int tile_tokens;
  int splits;  // At most: a short row has fewer stages.
  int slab_tiles;  // The token tiles that the workspace holds at once.
};

// `kernels` has the weights' kernel, then the gate's if that is in another format.
Tiling choose_tiling(const Product& product, std::span<const MatmulKernel> kernels,
                     size_t workspace_bytes, const Card& card);

// The workspace that one token takes for its panels and scale, and for one matrix's partial sums.
inline size_t panel_bytes_per_token(int64_t columns) {
  return 2 * round_up<int64_t>(columns, kWidestStage);
}

// Whether the copy engine can fetch the stack.
bool fits_boxes(const Stack& stack);

struct ThinLaunch {
  ThinPass pass;  // Without its workspace.
  LaunchShape shape;
};

bool suits_thin(const Product& product, const Card& card);

ThinLaunch plan_thin(const Product& product, const TokenTiles& tiles, const ThinKernel& kernel, const Card& card);

struct MatmulLaunch {
  MatmulPass pass;  // Without its workspace and its tensor maps.
  LaunchShape shape;
};

MatmulLaunch plan_matmul(const Product& product, const TokenTiles& tiles, int splits,
                         const MatmulKernel& kernel, const Card& card);

}  // namespace jaxggml::cuda
