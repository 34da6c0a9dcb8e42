// mul_mat and mul_mat_id, as one or more passes of the matvec kernel.
#include <algorithm>

#include "cuda/launch.h"
#include "cuda/matvec/few_rows.h"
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
  return !product.exact || kernel_of(product).has_floats;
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

// A thread block takes longer to read so many activations than another kernel takes to round them
// for all. Measured on an H200.
constexpr int64_t kFewestRoundedAhead = 12'000;
constexpr int64_t kMostRoundedJobs = 16;
constexpr size_t kMostStagedBytes = 2;  // For each activation.

bool may_round_ahead(int64_t jobs, int64_t batch_tokens, int64_t columns) {
  return batch_tokens > 1 && jobs <= kMostRoundedJobs &&
         batch_tokens * columns >= kFewestRoundedAhead;
}

bool rounds_ahead(const Product& product, const MatvecKernel& kernel, const Card& card) {
  const int64_t tokens = std::min<int64_t>(product.set_size.count, kernel.tokens);
  return card.path == Path::kHopper && !product.norm.gain.data &&
         may_round_ahead(product.jobs, tokens, product.up.columns);
}

void launch_pass(const MatvecLaunch& own, const MatvecKernel& kernel, const Card& card,
                 const Queue& queue) {
  const dim3 grid(batches_of(own.pass.product, kernel.tokens), own.pass.slices);
  prepare(kernel.function, card);
  launch(kernel.function, {grid, 32 * own.warps, own.shared_bytes, queue.early()}, queue.stream,
         own.pass);
}

// A product of one pass, after a kernel that rounds its activations into the workspace.
void run_rounded_ahead(const Product& product, const MatvecKernel& kernel, const Product* next,
                       Workspace workspace, const Card& card, const Queue& queue) {
  // The rounder lets the pass start at once, so it is no safer to read ahead than it was before.
  const Queue later = queue.early() ? queue : queue.then(Start::kReadAhead);
  const int columns = product.up.columns;
  MatvecLaunch own =
      plan_matvec(product, 0, columns, kernel, {later.start, next, /*is_rounded=*/true}, card);
  const size_t spans = size_t{product.jobs} * own.pass.token_spans;
  require_workspace(workspace.bytes >= spans * kernel.staged_span_bytes);
  own.pass.rounded = workspace.data;
  prefer_max_shared_memory(kernel.rounder);
  const dim3 grid(ceil_div(columns, 8 * kRounderThreads), product.jobs);
  launch(kernel.rounder, {.grid = grid, .threads = kRounderThreads, .early = queue.early()},
         queue.stream, own.pass);
  launch_pass(own, kernel, card, later);
}

// Launches a pass for each range of columns. They hand their sums on through `sums`.
void run_passes(const Product& product, const Product* next, float* sums, const float* gate_results,
                const Card& card, Queue queue) {
  const MatvecKernel kernel = kernel_of(product, batch_tokens({&product, 1}, card));
  const int columns = product.up.columns, step = columns_per_pass(columns, kernel, card);
  for (int first = 0; first < columns; first += step, queue = queue.then(Start::kReadAhead)) {
    const bool last = first + step >= columns;
    MatvecLaunch own = plan_matvec(product, first, std::min(step, columns - first), kernel,
                                   {queue.start, last ? next : nullptr}, card);
    own.pass.earlier_sums = first > 0 ? sums : nullptr;
    own.pass.sums_out = last ? nullptr : sums;
    own.pass.gate_results = gate_results;
    launch_pass(own, kernel, card, queue);
  }
}

}  // namespace

size_t matvec_workspace(const ProductSize& size) {
  const bool one_pass = !size.mixed && size.columns <= kOnePassColumns;
  const int64_t tokens = std::min<int64_t>(size.jobs / size.matrices, kMostMatvecTokens);
  const bool rounds = !size.used && may_round_ahead(size.jobs, tokens, size.columns);
  return std::max(one_pass ? 0 : 2 * size.jobs * size.rows * sizeof(float),
                  rounds ? size.jobs * size.columns * kMostStagedBytes : 0);
}

void matvec(const Product& product, const Product* next, Workspace workspace, const Queue& queue) {
  require_aligned(product);
  cuda::require_aligned({workspace.data});
  if (has_few_rows(product)) return multiply_few_rows({&product, 1}, queue);
  const Card card = Card::current(queue.path);
  const bool gated = product.gate.data, one_pass = takes_one_pass(product, card);
  if (product.norm.gain.data && product.up.columns > kOnePassColumns) {
    throw std::invalid_argument("these rows are too long for a norm in the same kernel");
  }
  if (has_one_format(product) && one_pass) {
    const MatvecKernel kernel = kernel_of(product, batch_tokens({&product, 1}, card));
    if (rounds_ahead(product, kernel, card))
      return run_rounded_ahead(product, kernel, next, workspace, card, queue);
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
  if (std::ranges::all_of(products, has_few_rows)) return multiply_few_rows(products, queue);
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
