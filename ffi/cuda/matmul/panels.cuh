// The order of the activations in a panel.
//
// A token's part of a panel is eight chunks of four words, swizzled as `wgmma` expects. Each of a
// row's four threads has weights for eight of those words. For `mma`, which reads them itself,
// thread t's are chunks 2t and 2t + 1. For `wgmma`, they are interleaved: word t of every chunk.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/matmul/pass.h"
#include "cuda/mma_ptx.cuh"

namespace jaxggml::cuda {

// The first column that thread 0 gives to a bfloat16 `panel`. Those of the other threads follow a
// fragment apart.
JAXGGML_FN uint32_t first_column(uint32_t panel, uint32_t fragment_values) {
  const uint32_t before = 16 * panel, in_fragment = before & (fragment_values - 1);
  return 4 * (before - in_fragment) + in_fragment;
}

}  // namespace jaxggml::cuda
