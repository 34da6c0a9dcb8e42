// soft_max on CUDA. It only enqueues kernels, so it can be captured in a graph.
#pragma once

#include "core/soft_max.h"
#include "cuda/operations.h"

namespace jaxggml::cuda {

size_t soft_max_workspace(size_t rows, size_t length);
void soft_max(const SoftMax& problem, Workspace workspace, Path path, cudaStream_t stream);

}  // namespace jaxggml::cuda
