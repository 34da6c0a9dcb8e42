// The properties of the GPU that launches are planned from.
#pragma once

#include "cuda/launch.h"
#include "cuda/operations.h"

namespace jaxggml::cuda {

// What the driver runs on the current card, out of all that the module holds. That may have been
// compiled for an earlier card, and then lacks this one's newer instructions.
struct Code {
  int architecture;  // Such as 90.
  bool has_wgmma;    // Only Hopper's own machine code does.
};

Code loaded_code();

struct Card {
  int multiprocessors;
  int shared_bytes;  // The most that one thread block can have.
  Path path;
  bool has_wgmma;
  bool has_fp8_cores;

  // A program may have been compiled for another GPU, so the path it asks for may not be granted.
  static Card current(Path wish);
};

}  // namespace jaxggml::cuda
