// The finish kernel adds partial sums in a fixed order, and turns them into results.
#pragma once

#include <span>

#include "cuda/card.h"
#include "cuda/matmul/pass.h"

namespace jaxggml::cuda {

// One of its thread blocks fits beside one of the small-batch kernel.
inline constexpr int kFinishThreads = 256;
inline constexpr int kFinishRegisters = 80;

struct Finishing {
  Product product;
  TokenTiles tiles;
  bool by_job;  // Whether the sums have a row for each job, and not for each of the tiles' slots.
  PartialSums sums[2];             // Up's and the gate's.
  const float* squares = nullptr;  // For a norm, those of each of up's splits: [splits][jobs].
};

// Takes up to kMostJoinedProducts, in one launch of about `most_blocks` thread blocks or fewer.
void finish(std::span<const Finishing> finishings, uint32_t most_blocks, const Card& card,
            cudaStream_t stream);

}  // namespace jaxggml::cuda
