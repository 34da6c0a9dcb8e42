// Lays out the workspace of `low_rank` and of its backward pass, and launches their kernels.
#include "cuda/context.h"
#include "cuda/experts_backward/pass.h"
#include "cuda/launch.h"
#include "cuda/low_rank/pass.h"
#include "cuda/workspace_parts.h"
#include "ops/blocks.h"
#include "steps/low_rank.h"
#include "steps/low_rank_backward.h"

namespace jaxggml::cuda {
namespace {

// Without experts, a factor's gradient is split by tokens into up to this many thread blocks,
// which a large card runs all at once.
constexpr uint32_t kGradientBlocks = 256;

LowRankTerm term_of(const auto& step) {
  const auto& size = step.size;
  require(size.R <= kMostRank && size.K % 8 == 0 && size.N % 8 == 0,
          "the rank is too large, or the rows are not multiples of eight");
  require_aligned({step.x.data, step.down.data, step.up.data, step.workspace.data});
  const SortedJobs jobs = SortedJobs::of(step, kLowRankTileJobs);
  return {.jobs = jobs,
          .x = JobRows::of(step.x, jobs.count),
          .down = step.down.input(),
          .up = step.up.input(),
          .rank = uint32_t(size.R),
          .columns = uint32_t(narrow(size.N))};
}

PackedFactor packed_factor(WorkspaceParts& parts, const LowRankTerm& term, bool is_up,
                           bool expands) {
  const uint32_t columns = is_up ? term.columns : term.x.columns;
  return {is_up ? term.up : term.down, columns, is_up, expands,
          parts.take(16 * term.jobs.experts * packed_chunks(columns, term.rank))};
}

// Returns the queue for the kernels that follow.
Queue sort_and_pack(SortedJobs& jobs, uint8_t* tables, const FactorPacking& packing,
                    const Queue& queue) {
  const Queue later = queue.then(Start::kEarly);
  pack_factors(packing, queue);
  if (jobs.is_routed) sort_jobs(jobs, tables, later);
  return later;
}

struct Forward {
  LowRankTerm term;
  WorkspaceParts parts;
  uint8_t* tables = parts.take(term.jobs.workspace_bytes());
  FactorPacking packing{term.jobs.experts,
                        term.rank,
                        {packed_factor(parts, term, /*is_up=*/false, /*expands=*/false),
                         packed_factor(parts, term, /*is_up=*/true, /*expands=*/true)}};
};

// One factor's gradient. Without experts, it is first summed in parts.
struct FactorGradient {
  OuterProducts products;
  PartSums sums{};

  FactorGradient(const OuterProducts& whole, WorkspaceParts& parts) : products(whole) {
    if (whole.sorted.is_routed) return;
    const uint32_t jobs = whole.sorted.count,
                   wanted = std::max(kGradientBlocks / outer_tiles(whole), 1u);
    products.split_jobs = round_up(ceil_div(jobs, wanted), 2 * kGradientStep);
    sums.count = ceil_div(jobs, products.split_jobs), sums.out = whole.out;
    sums.size = narrow(int64_t{whole.left.columns} * whole.right.columns);
    products.out = {parts.take(size_t{sums.count} * sums.size * sizeof(float))};
    sums.parts = static_cast<const float*>(products.out.data);
  }
};

// With h = x · downᵀ, which it computes again, and g = dy · up:
//   dx = g · down     d_down = gᵀ · x     d_up = dyᵀ · h
struct Backward {
  const LowRankBackwardStep& step;
  LowRankTerm term = term_of(step);
  WorkspaceParts parts{step.workspace.data};
  uint8_t* tables = parts.take(term.jobs.workspace_bytes());
  FactorPacking packing{term.jobs.experts,
                        term.rank,
                        {packed_factor(parts, term, /*is_up=*/true, /*expands=*/false),
                         packed_factor(parts, term, /*is_up=*/false, /*expands=*/true),
                         packed_factor(parts, term, /*is_up=*/false, /*expands=*/false)}};
  JobRows dy = JobRows::of(step.dy, term.jobs.count), h = hidden(), g = hidden();
  FactorGradient d_down{{term.jobs, g, term.x, step.d_down.output()}, parts};
  FactorGradient d_up{{term.jobs, dy, h, step.d_up.output()}, parts};

  JobRows hidden() {
    return {{parts.take(size_t{2} * term.jobs.count * term.rank), FloatType::kBF16}, term.rank};
  }
};

OutputFloats writable(const JobRows& rows) {
  return {const_cast<void*>(rows.values.data), rows.values.type};
}

}  // namespace

size_t workspace_bytes(const LowRankStep& step) {
  return step.tensor_cores ? Forward{term_of(step), WorkspaceParts(nullptr)}.parts.bytes() : 0;
}

void run(std::span<const LowRankStep> steps, const Context& context) {
  require(steps.size() <= kMostJoinedProducts, "too many terms share a launch");
  std::vector<LowRankTerm> terms;
  for (const LowRankStep& step : steps) {
    require_aligned({step.gain.data, step.residual.data, step.y.data});
    LowRankTerm& term = terms.emplace_back(term_of(step));
    term.norm = {step.gain.input(), step.epsilon};
    term.residual = {step.residual.input(), step.factor}, term.out = step.y.output();
    require(step.tensor_cores ? steps.size() == 1 && !step.gain && !step.exact
                              : term.jobs.count == terms[0].jobs.count,
            "these terms do not suit their kernel");
  }
  if (!steps[0].tensor_cores) return add_for_few_jobs(terms, context.queue);

  auto [term, parts, tables, packing] = Forward{terms[0], WorkspaceParts(steps[0].workspace.data)};
  require_workspace(parts.bytes() <= workspace_of(steps[0].workspace).bytes);
  const Queue queue = sort_and_pack(term.jobs, tables, packing, context.queue);
  multiply_tiles({term.jobs,
                  term.x,
                  packing.factors[0].packed,
                  packing.factors[1].packed,
                  term.rank,
                  term.columns,
                  {},
                  term.out,
                  term.residual},
                 queue);
}

size_t workspace_bytes(const LowRankBackwardStep& step) { return Backward{step}.parts.bytes(); }

void run(const LowRankBackwardStep& step, const Context& context) {
  Backward pass{step};
  require_aligned({step.dy.data, step.dx.data});
  require_workspace(pass.parts.bytes() <= workspace_of(step.workspace).bytes);
  LowRankTerm& term = pass.term;
  const Queue queue = sort_and_pack(term.jobs, pass.tables, pass.packing, context.queue);
  const PackedFactor* factors = pass.packing.factors;
  multiply_tiles({term.jobs, term.x, factors[2].packed, nullptr, term.rank, 0, writable(pass.h)},
                 queue);
  multiply_tiles({term.jobs, pass.dy, factors[0].packed, factors[1].packed, term.rank,
                  term.x.columns, writable(pass.g), step.dx.output()},
                 queue);
  for (FactorGradient* gradient : {&pass.d_up, &pass.d_down}) {
    gradient->products.sorted = term.jobs;
    sum_outer_products(gradient->products, queue);
  }
  if (!term.jobs.is_routed) add_parts(pass.d_up.sums, pass.d_down.sums, queue);
}

}  // namespace jaxggml::cuda
