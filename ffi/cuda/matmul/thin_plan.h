// Decides whether the thin kernel takes a product, and how it divides the work.
#pragma once

#include "cuda/card.h"
#include "cuda/matmul/thin.h"

namespace jaxggml::cuda {

bool suits_thin(const Product& product, const Card& card);

struct ThinLaunch {
  ThinPass pass;  // Without its workspace.
  LaunchShape shape;
};

ThinLaunch plan_thin(const Product& product, const TokenTiles& tiles, const ThinKernel& kernel,
                     const Card& card);

}  // namespace jaxggml::cuda
