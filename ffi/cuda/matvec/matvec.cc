// mul_mat and mul_mat_id, as one or more passes of the matvec kernel.
#include <algorithm>
#include <utility>
#include <vector>

#include "cuda/launch.h"
#include "cuda/matvec/few_rows.h"
#include "cuda/matvec/plan.h"
#include "cuda/operations.h"
#include "cuda/ranking.h"

namespace jaxggml::cuda {
namespace {

bool takes_one_pass(const Product& product, uint32_t tokens, const Card& card) {
  const Stack& up = product.up;
  const uint32_t staged_tokens = is_rounded(product, up) ? tokens : 1;
  return stage_alike(product) &&
         columns_per_pass(product, up, staged_tokens, card) == uint32_t(up.columns);
}

// Floats have the same arithmetic at either precision.
bool needs_exact_kernel(const Product& product, const Stack& weights) {
  return product.exact && sizes_of(weights.type).is_blocked();
}

// The instruction cache has room for one kind of matvec kernel, and experts need that of one token.
// Beside them, it is quicker to read this many bytes again from the L2 cache. Measured on an H200.
constexpr int64_t kMostRereadBytes = 22'000'000;

int64_t reread_bytes(std::span<const Product> products) {
  int64_t bytes = 0;
  for (const Product& own : products)
    bytes += (int64_t{own.jobs} - own.up.count) * own.up.rows *
             int64_t{own.up.row_bytes + own.gate.row_bytes};
  return bytes;
}

// The tokens of each batch: as many as there are, if their activations fit one pass. With ids, each
// job has a matrix of its own.
uint32_t batch_tokens(std::span<const Product> products, const Neighbours& around,
                      const Card& card) {
  if (around.has_experts && reread_bytes(products) <= kMostRereadBytes) return 1;
  uint32_t tokens = kMostMatvecTokens;
  const auto suits = [&](const Product& own) {
    return !own.ids && 2 * own.set_size.count > tokens && takes_one_pass(own, tokens, card);
  };
  const auto gains = [&](const Product& own) { return is_rounded(own, own.up); };
  while (tokens > 1 &&
         !(std::ranges::all_of(products, suits) && std::ranges::any_of(products, gains)))
    tokens /= 2;
  return tokens;
}

void start(const MatvecLaunch& own, uint32_t tokens, bool exact, const Card& card,
           cudaStream_t stream) {
  const bool bulk = card.path == Path::kHopper;
  const void* kernel = exact         ? matvec_kernel<1, true>(bulk)
                       : tokens == 1 ? matvec_kernel<1, false>(bulk)
                       : tokens == 2 ? matvec_kernel<2, false>(bulk)
                                     : matvec_kernel<4, false>(bulk);
  allow_shared_bytes(kernel, card.shared_bytes);
  prefer_max_shared_memory(kernel);
  launch(kernel, own.shape, stream, own.joint);
}

// A thread block takes longer to read so many activations than another kernel takes to round them
// for all. Without a norm it takes twice as many. Measured on an H200.
constexpr int64_t kFewestRoundedAhead = 12'000;
constexpr int64_t kMostRoundedJobs = 16;
constexpr size_t kMostStagedBytes = 3;  // For each activation.

bool may_round_ahead(int64_t jobs, int64_t batch_tokens, int64_t columns) {
  return batch_tokens > 1 && jobs <= kMostRoundedJobs &&
         batch_tokens * columns >= kFewestRoundedAhead;
}

bool rounds_ahead(std::span<const Product> products, uint32_t tokens, const Card& card) {
  const Product& first = products[0];
  const uint32_t batch = std::min(first.set_size.count, tokens);
  const auto stages_the_same = [&](const Product& own) {
    return is_rounded(own, own.up) && own.x.data == first.x.data &&
           own.norm.gain.data == first.norm.gain.data;
  };
  return card.path == Path::kHopper && std::ranges::all_of(products, stages_the_same) &&
         may_round_ahead(first.jobs, batch, first.up.columns) &&
         (first.norm.gain.data || int64_t{batch} * first.up.columns >= 2 * kFewestRoundedAhead);
}

void run_after_routing(std::span<const Product> products, Neighbours around, Workspace workspace,
                       const Queue& queue) {
  route(*std::exchange(around.routing, nullptr), queue);
  matvec(products, around, workspace, queue.then(Start::kEarly));
}

// Leaves the routing to the launch's thread blocks, unless they are too small or too many.
bool take_routing(MatvecLaunch& own, const Routing& routing, const Card& card) {
  const uint32_t offset = round_up(own.shape.shared_bytes, 16),
                 bytes = offset + ranking_shared_bytes(routing);
  const uint32_t neighbours = ceil_div<uint32_t>(own.shape.grid.x, card.multiprocessors);
  const bool fits = own.shape.threads >= int(ranking_threads(routing)) &&
                    own.shape.threads * neighbours <= 32 * kMatvecMostWarps &&
                    (bytes + kReservedBytes) * neighbours <= uint32_t(card.shared_bytes);
  if (!suits_ranking(routing) || !fits) return false;
  for (MatvecPass& pass : own.joint.passes) pass.ranking_offset = pass.product.ids ? offset : 0;
  own.joint.routing = routing, own.shape.shared_bytes = bytes;
  return true;
}

// Products of one pass each, perhaps after a kernel that rounds their activations.
void run_together(std::span<const Product> products, const Neighbours& around, Workspace workspace,
                  const Card& card, const Queue& queue) {
  std::vector<PassWork> works;
  for (const Product& own : products)
    works.push_back({own, 0, uint32_t(own.up.columns), true, own.gate.data != nullptr});
  const uint32_t tokens = batch_tokens(products, around, card);
  const bool rounds = rounds_ahead(products, tokens, card);
  // The rounder lets the pass start at once, so it is no safer to read ahead than it was before.
  const Start later = rounds && !queue.early() ? Start::kReadAhead : queue.start;
  MatvecLaunch own =
      plan_matvec(works, tokens, {later, around.next, rounds ? workspace.data : nullptr}, card);
  if (around.routing && !take_routing(own, *around.routing, card))
    return run_after_routing(products, around, workspace, queue);
  if (rounds) {
    const MatvecPass& pass = own.joint.passes[0];
    require_workspace(workspace.bytes >= size_t{pass.product.jobs} * pass.token_bytes);
    const dim3 grid(ceil_div<uint32_t>(pass.columns, kRounderWarps * kStagedColumns),
                    pass.product.jobs);
    prefer_max_shared_memory(rounder_kernel());
    launch(rounder_kernel(), {.grid = grid, .threads = 32 * kRounderWarps, .early = queue.early()},
           queue.stream, pass);
  }
  start(own, tokens, needs_exact_kernel(products[0], products[0].up), card, queue.stream);
}

// A pass for each range of columns, and for the gate apart from up if they need different
// activations. They hand their sums on through the workspace.
void run_in_passes(const Product& product, const Neighbours& around, Workspace workspace,
                   const Card& card, Queue queue) {
  std::vector<PassWork> works;
  const auto cut = [&](const Stack& weights, bool up, bool gate) {
    const uint32_t columns = weights.columns, step = columns_per_pass(product, weights, 1, card);
    for (uint32_t first = 0; first < columns; first += step)
      works.push_back({product, first, std::min(step, columns - first), up, gate});
  };
  if (!stage_alike(product)) cut(product.gate, false, true);
  cut(product.up, true, product.gate.data && stage_alike(product));

  const size_t results = size_t{product.jobs} * product.up.rows;
  require_workspace(workspace.bytes >= 2 * results * sizeof(float));
  float* const sums[] = {reinterpret_cast<float*>(workspace.data),
                         reinterpret_cast<float*>(workspace.data) + results};
  bool written[2] = {};
  for (const PassWork& work : works) {
    const bool is_last = &work == &works.back(), multiplies[] = {work.up, work.gate};
    MatvecLaunch own =
        plan_matvec({&work, 1}, 1, {queue.start, is_last ? around.next : nullptr}, card);
    MatvecPass& pass = own.joint.passes[0];
    pass.has_other_passes = true;
    for (int i = 0; i < 2; ++i) {
      pass.earlier_sums[i] = written[i] ? sums[i] : nullptr;
      pass.sums_out[i] = multiplies[i] && !is_last ? sums[i] : nullptr;
      written[i] |= multiplies[i];
    }
    start(own, 1, needs_exact_kernel(product, work.up ? product.up : product.gate), card,
          queue.stream);
    queue = queue.then(Start::kReadAhead);
  }
}

}  // namespace

size_t matvec_workspace(const ProductSize& size) {
  const bool one_pass = !size.mixed() && size.columns <= kOnePassColumns;
  const int64_t tokens = std::min<int64_t>(size.jobs / size.matrices, kMostMatvecTokens);
  const bool rounds = !size.used && may_round_ahead(size.jobs, tokens, size.columns);
  return std::max(one_pass ? 0 : 2 * size.jobs * size.rows * sizeof(float),
                  rounds ? size.jobs * size.columns * kMostStagedBytes : 0);
}

void matvec(std::span<const Product> products, const Neighbours& around, Workspace workspace,
            const Queue& queue) {
  const Card card = Card::current(queue.path);
  for (const Product& own : products) {
    require_aligned({own.up.data, own.gate.data, own.x.data, own.norm.gain.data, workspace.data});
    if (own.norm.gain.data && own.up.columns > kOnePassColumns)
      throw std::invalid_argument("these rows are too long for a norm in the same kernel");
  }
  const auto can_join = [&](const Product& own) {
    return takes_one_pass(own, 1, card) && !needs_exact_kernel(own, own.up);
  };
  if (products.size() > kMostJoinedProducts ||
      (products.size() > 1 && !std::ranges::all_of(products, can_join)))
    throw std::invalid_argument("these products cannot share a launch");

  const bool has_few = std::ranges::all_of(products, has_few_rows);
  if (around.routing && (has_few || !can_join(products[0])))
    return run_after_routing(products, around, workspace, queue);
  if (has_few) return multiply_few_rows(products, queue);
  if (!takes_one_pass(products[0], 1, card))
    return run_in_passes(products[0], around, workspace, card, queue);
  run_together(products, around, workspace, card, queue);
}

}  // namespace jaxggml::cuda
