// Decides when the small-batch kernel runs, and launches it.
#pragma once

#include <span>

#include "cuda/card.h"

namespace jaxggml::cuda {

// Always true without ids for up to 16 tokens, in rows of whole sixteens.
bool suits_small_batch(const Product& product, const Card& card);

size_t small_batch_workspace(const Product& product);

// Zero if there are too many jobs for the kernel.
size_t small_batch_workspace(const ProductSize& size);

// The products have the same jobs, activations and norm, and a workspace each. Only a lone one may
// have a gate.
void run_small_batch(std::span<const Product> products, std::span<const Workspace> workspaces,
                     const Card& card, const Queue& queue);

}  // namespace jaxggml::cuda
