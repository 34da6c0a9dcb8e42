// soft_max on CUDA. Each thread finds the tally (peak and sum of exponentials) of its own logits,
// then the row's threads combine their tallies.
#include "cuda/soft_max/logits.cuh"
#include "cuda/soft_max/plan.h"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kSharedBlockThreads = 128;  // For thread groups of a warp or less.

enum class Pass {
  kOnly,
  kCluster,
  kFirst,   // Writes each segment's tally to the workspace.
  kSecond,  // Reads the row again, and all its tallies.
};

struct Arguments {
  FastDivisor thread_group, segments;
  uint32_t groups_per_block;
  Pass pass;
  bool mask_first;
  Tally* tallies;
  SoftMax problem;
};

template <class X, int kWidth, int kLanes, int kValues>
__global__ void __launch_bounds__(SoftMaxPlan::kMostThreads, 1)
    soft_max_rows(const __grid_constant__ Arguments a) {
  __shared__ TallyExchange<SoftMaxPlan::kMostInCluster * SoftMaxPlan::kMostThreads / 32> exchange;
  const SoftMax& s = a.problem;
  if (a.pass == Pass::kFirst) ptx::let_next_kernel_start();
  if (a.pass == Pass::kCluster) exchange.open_cluster(a.segments.count);
  // The second pass runs backwards, to begin with what the L2 cache still holds.
  const uint32_t block = a.pass == Pass::kSecond ? gridDim.x - 1 - blockIdx.x : blockIdx.x;
  const auto [thread_group, rank] = a.thread_group.divmod(threadIdx.x);
  const uint32_t item = block * a.groups_per_block + thread_group;
  if (item >= s.rows * a.segments.count) return;
  const auto [row, segment] = a.segments.divmod(item);

  Logits<X, kWidth, kLanes, kValues> logits(s, row, segment * a.thread_group.count + rank);
  const SoftMax::Places places = logits.load(a.mask_first);
  const float sink = s.sink_at(places);
  const Tally own = logits.exponentiate();

  Tally all;
  if (a.thread_group.count < 32) {
    all = join_lanes(own, a.thread_group.count);
  } else if (a.pass == Pass::kSecond) {
    ptx::wait_for_previous_kernel();
    all = join_all(a.tallies + row * a.segments.count, a.segments.count);
  } else {
    all = join_warp(own);
    if (a.pass == Pass::kCluster) {
      all = exchange.join_cluster(all, segment, a.segments.count);
    } else if (a.thread_group.count > 32) {
      all = exchange.join_block(all);
    }
    if (a.pass == Pass::kFirst) {
      if (rank == 0) a.tallies[item] = all;
      return;
    }
  }
  if (s.sinks.data) all = all + Tally{sink, 1};
  logits.store(all.total == 0 ? 0 : quotient(fast_exp(own.peak - all.peak), all.total));
}

// Of the kernels with kFewest to kMost values.
template <class X, int kWidth, int kLanes, int kFewest, int kMost>
const void* kernel_for(uint32_t values) {
  if constexpr (kFewest < kMost) {
    if (values > kFewest) return kernel_for<X, kWidth, kLanes, 2 * kFewest, kMost>(values);
  }
  if (values != kFewest) throw std::logic_error("soft_max has no kernel for its plan");
  return reinterpret_cast<const void*>(soft_max_rows<X, kWidth, kLanes, kFewest>);
}

template <class X>
const void* kernel_for(const SoftMaxPlan& plan) {
  constexpr int kVector = 16 / X::kBytes;
  if (plan.width > 1) return kernel_for<X, kVector, 8, kVector, 32>(plan.values);
  if (plan.lanes == 2) return kernel_for<X, 1, 2, 4, 8>(plan.values);
  if (plan.lanes == 8) return kernel_for<X, 1, 8, 8, 16>(plan.values);
  return kernel_for<X, 1, 32, 8, 32>(plan.values);
}

}  // namespace

void launch_soft_max(const SoftMax& problem, const SoftMaxPlan& plan, Workspace workspace,
                     cudaStream_t stream) {
  const FloatType type = problem.x.type;
  const void* kernel = type == FloatType::kF32   ? kernel_for<F32>(plan)
                       : type == FloatType::kF16 ? kernel_for<F16>(plan)
                                                 : kernel_for<BF16>(plan);
  const size_t items = size_t{problem.rows} * plan.segments;
  if (items >> 31) throw std::invalid_argument("there are too many logits for one call");
  Arguments arguments{
      .thread_group = plan.thread_group,
      .segments = plan.segments,
      .groups_per_block = plan.thread_group > 32 ? 1 : kSharedBlockThreads / plan.thread_group,
      .pass = plan.cluster ? Pass::kCluster : Pass::kOnly,
      .mask_first = plan.mask_first,
      .tallies = reinterpret_cast<Tally*>(workspace.data),
      .problem = problem};
  LaunchShape shape{.grid = ceil_div<size_t>(items, arguments.groups_per_block),
                    .threads = int(plan.thread_group * arguments.groups_per_block),
                    .cluster = plan.cluster ? plan.segments : 1};
  if (plan.segments > 1 && !plan.cluster) {
    require_workspace(workspace.bytes >= items * sizeof(Tally));
    arguments.pass = Pass::kFirst;
    launch(kernel, shape, stream, arguments);
    arguments.pass = Pass::kSecond;
    shape.early = plan.early;
  }
  launch(kernel, shape, stream, arguments);
}

}  // namespace jaxggml::cuda
