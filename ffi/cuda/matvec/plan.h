// Decides how the matvec kernel divides its work.
#pragma once

#include <span>

#include "cuda/card.h"
#include "cuda/matvec/pass.h"

namespace jaxggml::cuda {

constexpr int kReservedBytes = 1024;  // The shared memory that CUDA keeps for each thread block.

// Whether the activations are rounded to 8 bits for these weights.
bool is_rounded(const Product& product, const Stack& weights);

// Whether up and the gate can read the same staged activations.
bool stage_alike(const Product& product);

// What one token takes in shared memory.
uint32_t staged_bytes(const Product& product, const Stack& weights, uint32_t columns);

// The columns per pass: all of them, if the staged `tokens` fit half of shared memory.
uint32_t columns_per_pass(const Product& product, const Stack& weights, uint32_t tokens,
                          const Card& card);

// What one pass multiplies.
struct PassWork {
  const Product& product;
  uint32_t first_column, columns;
  bool up, gate;
};

// What comes before and after a launch in its call.
struct Surroundings {
  Start start;
  const Product* next;  // May be null.
  uint8_t* staged;      // Null, or where the kernel before leaves the activations.
};

struct MatvecLaunch {
  MatvecPasses joint;
  LaunchShape shape;
};

// Divides the multiprocessors among the passes, in batches of up to `tokens`.
MatvecLaunch plan_matvec(std::span<const PassWork> works, uint32_t tokens, Surroundings around,
                         const Card& card);

}  // namespace jaxggml::cuda
