// Brings a format's codebook to shared memory.
#pragma once

#include "cuda/ptx.cuh"

namespace jaxggml::cuda {

// `Decoder` has kGridBytes and, if those are not zero, a Format. The first `threads` threads copy.
template <class Decoder>
JAXGGML_FN void start_copying_grid(void* grid, uint32_t threads = blockDim.x) {
  if constexpr (Decoder::kGridBytes > 0) {
    for (uint32_t i = 16 * threadIdx.x; i < Decoder::kGridBytes; i += 16 * threads) {
      ptx::copy_16(ptx::shared_address(grid) + i, Decoder::Format::grid() + i / 4);
    }
    ptx::commit_copies();
  }
}

}  // namespace jaxggml::cuda
