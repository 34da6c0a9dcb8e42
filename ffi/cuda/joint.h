// Several products in one launch, whose thread blocks follow each other in blockIdx.x.
#pragma once

#include "core/numeric.h"

namespace jaxggml::cuda {

inline constexpr int kMostJoinedProducts = 4;

// Which of them a thread block belongs to. Those that do not exist start at UINT32_MAX.
JAXGGML_FN uint32_t part_of(const uint32_t (&first_blocks)[kMostJoinedProducts], uint32_t block) {
  uint32_t part = 0;
  JAXGGML_UNROLL
  for (int i = 1; i < kMostJoinedProducts; ++i) part += block >= first_blocks[i];
  return part;
}

}  // namespace jaxggml::cuda
