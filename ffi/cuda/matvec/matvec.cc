// mul_mat and mul_mat_id, as one or more passes of the matvec kernel.
#include <algorithm>

#include "cuda/format_kernels.h"
#include "cuda/launch.h"
#include "cuda/matvec/plan.h"
#include "cuda/operations.h"

namespace jaxggml::cuda {
namespace {

// A program may have been compiled for another card, so its path is a wish.
Card current_card(Path wish) {
  const bool has_bulk_copies = device_attribute(cudaDevAttrComputeCapabilityMajor) >= 9;
  return {.multiprocessors = device_attribute(cudaDevAttrMultiProcessorCount),
          .shared_bytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          .path = has_bulk_copies ? wish : Path::kAmpere};
}

MatvecKernel kernel_of(const Product& product) {
  const FormatKernels kernels = kernels_of(product.up.type);
  return product.exact ? kernels.exact_matvec : kernels.matvec;
}

// Launches a pass for each range of columns. They hand their sums on through `sums`.
void run_passes(const Product& product, float* sums, const float* gate_results, const Card& card,
                cudaStream_t stream) {
  const MatvecKernel kernel = kernel_of(product);
  check(cudaFuncSetAttribute(kernel.function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             card.shared_bytes),
        "reserving shared memory");
  const int columns = product.up.columns, step = columns_per_pass(columns, kernel, card);
  for (int first = 0; first < columns; first += step) {
    auto [pass, slices, warps, shared_bytes] =
        plan_matvec(product, first, std::min(step, columns - first), kernel, card);
    pass.earlier_sums = first > 0 ? sums : nullptr;
    pass.sums_out = first + step < columns ? sums : nullptr;
    pass.gate_results = gate_results;
    launch(kernel.function, dim3(product.jobs, slices), 32 * warps, shared_bytes, stream, pass);
  }
}

}  // namespace

void multiply(const Product& product, float* workspace, Path path, cudaStream_t stream) {
  require_aligned({product.up.data, product.gate.data, product.x.data});
  const Card card = current_card(path);
  const bool gated = product.gate.data;
  const int columns = product.up.columns;
  if ((!gated || product.gate.type == product.up.type) &&
      columns_per_pass(columns, kernel_of(product), card) >= columns) {
    return run_passes(product, nullptr, nullptr, card, stream);
  }
  if (!workspace) throw std::invalid_argument("this product needs a workspace");

  // The gate goes first, as a product of its own, and the last pass of `up` applies the GLU.
  float* gate_results = gated ? workspace + int64_t{product.jobs} * product.up.rows : nullptr;
  Product up = product;
  up.gate = {};
  if (gated) {
    Product gate = up;
    gate.up = product.gate;
    gate.out = {gate_results, FloatType::kF32};
    run_passes(gate, workspace, nullptr, card, stream);
  }
  run_passes(up, workspace, gate_results, card, stream);
}

}  // namespace jaxggml::cuda
