// The operations on CUDA. Each only enqueues kernels, so it can be captured in a graph.
#pragma once

#include <optional>
#include <span>

#include "core/problems.h"
#include "cuda/neighbours.h"
#include "cuda/queue.h"

namespace jaxggml {
struct Convolution;
struct DeltaNet;
struct Rope;
struct RopeStore;
}  // namespace jaxggml

namespace jaxggml::cuda {

// What the size of a product's workspace depends on.
struct ProductSize {
  int64_t jobs;
  int64_t used;  // The ids of each token, or 0 without ids.
  int64_t matrices;
  int64_t rows;
  int64_t columns;
  int32_t type;
  std::optional<int32_t> gate_type;

  bool mixed() const { return gate_type.value_or(type) != type; }
};

// Reads blocks once for up to four tokens, and other weights once for each job. If they are small,
// it also prefetches some of the next product's to the L2 cache.
// Several products share a launch, whatever their formats; none may read what another writes, and
// the workspace is the first one's.
size_t matvec_workspace(const ProductSize& size);
void matvec(std::span<const Product> products, const Neighbours& around, Workspace workspace,
            const Queue& queue);

// Reads the weights once for each tile of tokens, and multiplies on the tensor cores.
size_t matmul_workspace(const ProductSize& size);
void matmul(const Product& product, Workspace workspace, const Queue& queue);
void matmul(const Fp8Product& product, Workspace workspace, const Queue& queue);

// Rows of activations in bfloat16 are padded to whole stages, of at most 512 columns.
constexpr size_t panel_bytes_per_token(int64_t columns) {
  return 2 * round_up<int64_t>(columns, 512);
}

// Both products of experts with a gate. `hidden.out` is only scratch, with room for such rows.
void gated_experts(const Product& hidden, const Product& down, Workspace workspace,
                   const Queue& queue);

// Products of a few tokens in one launch. They have the same activations and norm, and no gate.
void joint_matmul(std::span<const Product> products, std::span<const Workspace> workspaces,
                  const Queue& queue);

// The workspace serves one product, then the other. For the matvec, a `routing` that gives the ids
// may be left to it.
void moe(const ExpertBlock& block, bool tensor_cores, Workspace workspace, const Queue& queue,
         const Routing* routing = nullptr);
// The same on the tensor cores, without the sum of the experts.
void multiply_experts(const ExpertBlock& block, Workspace workspace, const Queue& queue);
void route(const Routing& routing, const Queue& queue);

// Up to four norms of one shape, without gates, run in turn in one launch.
void rms_norm(std::span<const Normalizing> chain, const Queue& queue);
void rope(const Rope& problem, const Queue& queue);
void rope_store(const RopeStore& problem, const Queue& queue);

void ssm_conv(const Convolution& conv, const Queue& queue);
size_t delta_net_workspace(const DeltaNet& net);
void delta_net(const DeltaNet& net, Workspace workspace, const Queue& queue);

void decode(const Decoding& decoding, cudaStream_t stream);

// For `lists` lists of `writes` ids each.
size_t encode_workspace(size_t lists, size_t writes);
void encode(const Encoding& encoding, Workspace workspace, Path path, cudaStream_t stream);

}  // namespace jaxggml::cuda
