// The kernel for products of a few rows of floats.
#pragma once

#include <span>

#include "core/problems.h"
#include "cuda/queue.h"

namespace jaxggml::cuda {

// The answer does not depend on the count of tokens, so neither do a token's bits.
bool has_few_rows(const Product& product);

// Takes up to kMostJoinedProducts such products, with the same jobs and columns.
void multiply_few_rows(std::span<const Product> products, const Queue& queue);

}  // namespace jaxggml::cuda
