// mul_mat and mul_mat_id, as one or more passes of the matvec kernel.
#include <algorithm>

#include "cuda/launch.h"
#include "cuda/matvec/plan.h"
#include "cuda/operations.h"

namespace jaxggml::cuda {
namespace {

MatvecKernel kernel_of(const Product& product, int tokens = 1) {
  return matvec_kernel(product.up.type, product.exact, tokens);
}

bool takes_one_pass(const Product& product, const Card& card, int tokens = 1) {
  return columns_per_pass(product.up.columns, kernel_of(product, tokens), card) >=
         product.up.columns;
}

bool has_one_format(const Product& product) {
  return !product.gate.data || product.gate.type == product.up.type;
}

// Floats have the same arithmetic at either precision.
bool has_default_dot(const Product& product) {
  return kernel_of(product).function == matvec_kernel(product.up.type, false, 1).function;
}

// The tokens of each batch: as many as there are, if their activations fit one pass. With ids, each
// job has a matrix of its own.
int batch_tokens(std::span<const Product> products, const Card& card) {
  int tokens = kMostMatvecTokens;
  const auto suits = [&](const Product& own) {
    return !own.ids && 2 * own.set_size.count > uint32_t(tokens) &&
           takes_one_pass(own, card, tokens);
  };
  const auto gains = [&](const Product& own) { return kernel_of(own, tokens).tokens > 1; };
  while (tokens > 1 &&
         !(std::ranges::all_of(products, suits) && std::ranges::any_of(products, gains)))
    tokens /= 2;
  return tokens;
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
  const MatvecKernel kernel = kernel_of(product, batch_tokens({&product, 1}, card));
  prepare(kernel.function, card);
  const int columns = product.up.columns, step = columns_per_pass(columns, kernel, card);
  for (int first = 0; first < columns; first += step, queue = queue.then(Start::kReadAhead)) {
    const bool last = first + step >= columns;
    auto [pass, warps, shared_bytes] =
        plan_matvec(product, first, std::min(step, columns - first), kernel,
                    {queue.start, last ? next : nullptr}, card);
    pass.earlier_sums = first > 0 ? sums : nullptr;
    pass.sums_out = last ? nullptr : sums;
    pass.gate_results = gate_results;
    launch(kernel.function,
           {dim3(batches_of(pass), pass.slices), 32 * warps, shared_bytes, queue.early()},
           queue.stream, pass);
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
  if (product.norm.gain.data && product.up.columns > kOnePassColumns) {
    throw std::invalid_argument("these rows are too long for a norm in the same kernel");
  }
  if (has_one_format(product) && one_pass) {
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
  run_passes(up, next, sums, gate_results, card, gated ? queue.then(Start::kReadAhead) : queue);
}

void joint_matvec(std::span<const Product> products, const Product* next, const Queue& queue) {
  const auto can_join = [](const Product& own) {
    return has_default_dot(own) && has_one_format(own) && own.up.columns <= kOnePassColumns;
  };
  if (products.size() > kMostJoinedPasses || !std::ranges::all_of(products, can_join)) {
    throw std::invalid_argument("these products cannot share a launch");
  }
  for (const Product& product : products) require_aligned(product);
  const Card card = Card::current(queue.path);
  const int tokens = batch_tokens(products, card);
  const auto [joint, shape] = plan_joint_matvec(products, tokens, {queue.start, next}, card);
  const void* kernel = tokens == 1   ? joint_matvec_kernel<1>(products)
                       : tokens == 2 ? joint_matvec_kernel<2>(products)
                                     : joint_matvec_kernel<4>(products);
  prepare(kernel, card);
  launch(kernel, shape, queue.stream, joint);
}

}  // namespace jaxggml::cuda
