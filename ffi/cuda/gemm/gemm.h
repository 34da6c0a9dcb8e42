// Products of many tokens on the 8-bit tensor cores. FP8 weights are multiplied as they are. Blocks
// are decoded to int8 in the workspace, a slab at a time.
#pragma once

#include "cuda/operations.h"

namespace jaxggml::cuda {

size_t gemm_workspace(const ProductSize& size);

// Whether the products give just the queries, keys and values of `store`, and their epilogue can do
// all its work.
bool gemm_can_store(std::span<const Product> products, const RopeStore& store, const Queue& queue);

// The work of the steps around them that products of blocks can do. Either may be null.
struct GemmEnds {
  // Their activations are this block's result, whose experts have yet to be added.
  const ExpertBlock* experts;
  // Only this step's results are written, and not those of the products.
  const RopeStore* store;
};

// Several products must have the same activations and norm, and neither a gate nor ids. Those
// activations are rounded once. `fp8` is null for blocks, which cannot have ids.
void gemm(std::span<const Product> products, const Fp8Activations* fp8,
          std::span<const Workspace> workspaces, const Queue& queue, GemmEnds ends = {});

}  // namespace jaxggml::cuda
