// The operations on CUDA. Each only enqueues kernels, so it can be captured in a graph.
#pragma once

#include <cuda_runtime_api.h>

#include "core/problems.h"

namespace jaxggml::cuda {

enum class Path { kAmpere, kHopper };

// A gate in another format, or more than 8,192 columns, needs a `workspace` of two floats per
// result.
void multiply(const Product& product, float* workspace, Path path, cudaStream_t stream);
void decode(const Decoding& decoding, cudaStream_t stream);
void encode(const Encoding& encoding, cudaStream_t stream);

}  // namespace jaxggml::cuda
