#include "cuda/soft_max/plan.h"

#include <algorithm>

#include "cuda/soft_max/soft_max.h"

namespace jaxggml::cuda {
namespace {

// Only longer rows than this take two passes, and their segments have at least kShortestSegment.
constexpr uint32_t kAlwaysWhole = 8 * SoftMaxPlan::kMostThreads;
constexpr uint32_t kShortestSegment = 1024;

// By the logits for each multiprocessor. The limits here and below were measured on an H100.
enum class Load { kLight, kMiddling, kHeavy };

Load load_of(const SoftMax& s, const Card& card) {
  const int64_t each = int64_t{s.rows} * s.length / card.multiprocessors;
  return each <= 8192 ? Load::kLight : each <= 24576 ? Load::kMiddling : Load::kHeavy;
}

// Few values end a light load soonest. Otherwise about 64 bytes keep enough loads on their way.
uint32_t most_values(const SoftMax& s, uint32_t width, Load load) {
  if (load == Load::kLight) return s.length <= 16384 ? 8 : 16;
  if (width == 8 || s.length > 32768) return 32;
  // With no other operand to wait for, memory serves many small threads a little faster.
  if (width == 4 && load == Load::kHeavy && !s.mask && !s.bias.data) {
    return std::clamp(std::bit_ceil(s.length / 256), 4u, 16u);
  }
  return 16;
}

}  // namespace

SoftMaxPlan plan_soft_max(const SoftMax& s, const Card& card) {
  const Load load = load_of(s, card);
  const bool hopper = card.path == Path::kHopper, light = load == Load::kLight;
  const uint32_t length = s.length, vector = 16 / bytes_of(s.x.type);

  SoftMaxPlan plan{.width = length % vector ? 1 : vector, .segments = 1, .early = hopper};
  plan.lanes = plan.width > 1 ? 8 : length <= 16 ? 2 : length <= 128 ? 8 : 32;
  const uint32_t fewest = plan.width > 1 ? plan.width : plan.lanes == 2 ? 4 : 8;
  plan.values = std::clamp(std::bit_ceil(ceil_div(length, plan.lanes)), fewest,
                           most_values(s, plan.width, load));
  // This gains a fifth under a causal mask, and loses a few percent under one with no gaps.
  plan.mask_first = load == Load::kHeavy && s.mask_length > 1 && length >= 64 && length <= 8192;

  uint32_t threads = round_up(ceil_div(length, plan.values), plan.lanes);
  threads = std::min(threads, length / plan.width);
  // Small thread blocks overlap each other's loads and stores. But under a light load, a cluster
  // has too few multiprocessors for a long row, which two passes spread over all.
  const uint32_t block = light ? 256 : 128, largest = light ? block : SoftMaxPlan::kMostThreads;
  if (hopper && threads > (light ? 512 : 384) && threads <= SoftMaxPlan::kMostInCluster * largest) {
    plan.cluster = true;
    plan.segments = std::min(ceil_div(threads, block), SoftMaxPlan::kMostInCluster);
  } else if (threads > SoftMaxPlan::kMostThreads) {
    plan.segments = ceil_div(threads, 256u);
  }
  threads = ceil_div(threads, plan.segments);
  plan.thread_group = threads <= 32 ? std::bit_ceil(threads) : round_up(threads, 32u);
  return plan;
}

size_t soft_max_workspace(size_t rows, size_t length) {
  if (length <= kAlwaysWhole) return 0;
  return rows * ceil_div<size_t>(length, kShortestSegment) * 2 * sizeof(float);
}

void soft_max(const SoftMax& problem, Workspace workspace, Path path, cudaStream_t stream) {
  require_aligned({problem.x.data, problem.out.data, problem.mask, problem.bias.data});
  launch_soft_max(problem, plan_soft_max(problem, Card::current(path)), workspace, stream);
}

}  // namespace jaxggml::cuda
