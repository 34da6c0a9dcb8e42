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

bool takes_one_pass(const Product& product, const Card& card) {
  return columns_per_pass(product.up.columns, kernel_of(product), card) >= product.up.columns;
}

bool can_join(const Product& own) {
  const bool one_format = !own.gate.data || own.gate.type == own.up.type;
  return own.jobs == own.set_size.count && !own.exact && one_format &&
         own.up.columns <= kOnePassColumns;
}

void require_aligned(const Product& product) {
  cuda::require_aligned(
      {product.up.data, product.gate.data, product.x.data, product.norm.gain.data});
}

void prepare(const void* kernel, const Card& card) {
  allow_shared_bytes(kernel, card.shared_bytes);
  prefer_max_shared_memory(kernel);
}

// Launches a pass for each range of columns. They hand their sums on through `sums`.
void run_passes(const Product& product, const Product* next, float* sums, const float* gate_results,
                const Card& card, Queue queue) {
  const MatvecKernel kernel = kernel_of(product);
  prepare(kernel.function, card);
  const int columns = product.up.columns, step = columns_per_pass(columns, kernel, card);
  for (int first = 0; first < columns; first += step, queue.start = Start::kInTurn) {
    const bool last = first + step >= columns;
    auto [pass, warps, shared_bytes] =
        plan_matvec(product, first, std::min(step, columns - first), kernel,
                    {queue.start, last ? next : nullptr}, card);
    pass.earlier_sums = first > 0 ? sums : nullptr;
    pass.sums_out = last ? nullptr : sums;
    pass.gate_results = gate_results;
    launch(kernel.function,
           {dim3(product.jobs, pass.slices), 32 * warps, shared_bytes, queue.early()}, queue.stream,
           pass);
  }
}

}  // namespace

size_t matvec_workspace(const ProductSize& size) {
  const bool one_pass = !size.mixed && size.columns <= kOnePassColumns;
  return one_pass ? 0 : 2 * size.jobs * size.rows * sizeof(float);
}

void matvec(const Product& product, const Product* next, Workspace workspace, const Queue& queue) {
  require_aligned(product);
  cuda::require_aligned({workspace.data});
  const Card card = Card::current(queue.path);
  const bool gated = product.gate.data, one_pass = takes_one_pass(product, card);
  if (product.norm.gain.data && !one_pass) {
    throw std::invalid_argument("these rows are too long for a norm in the same kernel");
  }
  if ((!gated || product.gate.type == product.up.type) && one_pass) {
    return run_passes(product, next, nullptr, nullptr, card, queue);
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
    gate.residual = {};
    gate.out = {gate_results, FloatType::kF32};
    run_passes(gate, nullptr, sums, nullptr, card, queue);
  }
  run_passes(up, next, sums, gate_results, card, gated ? queue.then(Start::kInTurn) : queue);
}

void joint_matvec(std::span<const Product> products, const Product* next, const Queue& queue) {
  if (products.size() > kMostJoinedPasses || !std::ranges::all_of(products, can_join)) {
    throw std::invalid_argument("these products cannot share a launch");
  }
  for (const Product& product : products) require_aligned(product);
  const Card card = Card::current(queue.path);
  const auto [joint, shape] = plan_joint_matvec(products, {queue.start, next}, card);
  const void* kernel = joint_matvec_kernel(products);
  prepare(kernel, card);
  launch(kernel, shape, queue.stream, joint);
}

}  // namespace jaxggml::cuda
