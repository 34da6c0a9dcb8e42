// What planners know of the card.
#pragma once

#include "cuda/launch.h"
#include "cuda/operations.h"

namespace jaxggml::cuda {

struct Card {
  int multiprocessors;
  int shared_bytes;  // The most that one thread block can have.
  Path path;
  bool has_wgmma;  // Later cards keep Hopper's copy engine, but not its matrix instructions.

  // A program may have been compiled for another card, so its path is a wish.
  static Card current(Path wish) {
    const int generation = device_attribute(cudaDevAttrComputeCapabilityMajor);
    const Path path = generation >= 9 ? wish : Path::kAmpere;
    return {.multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount),
            .shared_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
            .path = path,
            .has_wgmma = path == Path::kHopper && generation == 9};
  }
};

}  // namespace jaxggml::cuda
