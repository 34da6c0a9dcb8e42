// mul_mat and mul_mat_id, as one or more passes of the matvec kernel.
#include <algorithm>

#include "cuda/format_kernels.h"
#include "cuda/launch.h"
#include "cuda/matvec/plan.h"
#include "cuda/operations.h"

namespace jaxggml::cuda {
namespace {

// On every card, the activations of this many columns fit shared memory.
constexpr int kOnePassColumns = 8192;

MatvecKernel kernel_of(const Product& product) {
  const FormatKernels kernels = kernels_of(product.up.type);
  return product.exact ? kernels.exact_matvec : kernels.matvec;
}

// Launches a pass for each range of columns. They hand their sums on through `sums`.
void run_passes(const Product& product, float* sums, const float* gate_results, bool early,
                const Card& card, cudaStream_t stream) {
  const MatvecKernel kernel = kernel_of(product);
  allow_shared_bytes(kernel.function, card.shared_bytes);
  const int columns = product.up.columns, step = columns_per_pass(columns, kernel, card);
  for (int first = 0; first < columns; first += step) {
    auto [pass, slices, warps, shared_bytes] =
        plan_matvec(product, first, std::min(step, columns - first), kernel, card);
    pass.earlier_sums = first > 0 ? sums : nullptr;
    pass.sums_out = first + step < columns ? sums : nullptr;
    pass.gate_results = gate_results;
    pass.early = early && first == 0;
    launch(kernel.function, {dim3(product.jobs, slices), 32 * warps, shared_bytes, pass.early},
           stream, pass);
  }
}

}  // namespace

size_t matvec_workspace(const ProductSize& size) {
  const bool one_pass = !size.mixed && size.columns <= kOnePassColumns;
  return one_pass ? 0 : 2 * size.jobs * size.rows * sizeof(float);
}

void matvec(const Product& product, Workspace workspace, Path path, cudaStream_t stream,
            bool early) {
  require_aligned({product.up.data, product.gate.data, product.x.data, workspace.data});
  const Card card = Card::current(path);
  const bool gated = product.gate.data;
  const int columns = product.up.columns;
  if ((!gated || product.gate.type == product.up.type) &&
      columns_per_pass(columns, kernel_of(product), card) >= columns) {
    return run_passes(product, nullptr, nullptr, early, card, stream);
  }
  const size_t results = size_t{product.jobs} * product.up.rows;
  require_workspace(workspace.bytes >= 2 * results * sizeof(float));
  float* sums = reinterpret_cast<float*>(workspace.data);

  // The gate goes first, as a product of its own, and the last pass of `up` applies the GLU.
  float* gate_results = gated ? sums + results : nullptr;
  Product up = product;
  up.gate = {};
  if (gated) {
    Product gate = up;
    gate.up = product.gate;
    gate.out = {gate_results, FloatType::kF32};
    run_passes(gate, sums, nullptr, early, card, stream);
  }
  run_passes(up, sums, gate_results, early && !gated, card, stream);
}

}  // namespace jaxggml::cuda
