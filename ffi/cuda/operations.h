// The operations on CUDA. Each only enqueues kernels, so it can be captured in a graph.
#pragma once

#include <cuda_runtime_api.h>

#include "core/problems.h"

namespace jaxggml::cuda {

enum class Path { kAmpere, kHopper };

// What the size of a product's workspace depends on.
struct ProductSize {
  int64_t jobs;
  int64_t used;  // The ids of each token, or 0 without ids.
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  bool mixed;  // Whether there is a gate, in another format than the weights'.
};

// Reads the weights once for each job. If `early`, it fetches them while the kernel before still
// runs, which must then write none of its operands but `x`.
size_t matvec_workspace(const ProductSize& size);
void matvec(const Product& product, Workspace workspace, Path path, cudaStream_t stream,
            bool early = false);

// Reads them once for a tile of tokens, and multiplies on the tensor cores.
size_t matmul_workspace(const ProductSize& size);
void matmul(const Product& product, Workspace workspace, Path path, cudaStream_t stream);
void matmul(const Fp8Product& product, Workspace workspace, Path path, cudaStream_t stream);

// The workspace serves one product, then the other.
void moe(const ExpertBlock& block, bool tensor_cores, Workspace workspace, Path path,
         cudaStream_t stream);
void route(const Routing& routing, cudaStream_t stream);

void decode(const Decoding& decoding, cudaStream_t stream);

// For `lists` lists of `writes` ids each.
size_t encode_workspace(size_t lists, size_t writes);
void encode(const Encoding& encoding, Workspace workspace, Path path, cudaStream_t stream);

}  // namespace jaxggml::cuda
