// Decides whether the small-batch kernel takes a product, and how it divides the work.
#pragma once

#include "cuda/card.h"
#include "cuda/matmul/small_batch/pass.h"

namespace jaxggml::cuda {

bool suits_small_batch(const Product& product, const Card& card);

struct SmallBatchLaunch {
  SmallBatchPass pass;  // Without its workspace.
  LaunchShape shape;
};

SmallBatchLaunch plan_small_batch(const Product& product, const TokenTiles& tiles,
                                  const SmallBatchKernel& kernel, const Card& card);

}  // namespace jaxggml::cuda
