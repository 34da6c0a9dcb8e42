// The one product of the tensor cores whose activations stay unrounded.
#pragma once

#include "cuda/card.h"

namespace jaxggml::cuda {

// For float32 weights without a gate, and a multiple of 16 columns.
void multiply_exactly(const Product& product, const Card& card, const Queue& queue);

}  // namespace jaxggml::cuda
