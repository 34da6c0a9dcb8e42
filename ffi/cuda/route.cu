// route on CUDA. Many tokens get a warp each. Few get a thread for each expert, since their time is
// that of the longest chain of instructions.
#include "core/router.h"
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "cuda/ptx.cuh"
#include "cuda/warp.cuh"

namespace jaxggml::cuda {
namespace {

__global__ void __launch_bounds__(Warp::kSize)
    route_tokens(const __grid_constant__ Routing routing) {
  extern __shared__ int32_t route_scratch[];
  ptx::let_next_kernel_start();
  // Unlike the logits, the bias is in no cache.
  const uint32_t bias_bytes = routing.bias.data ? routing.experts * bytes_of(routing.bias.type) : 0;
  for (uint32_t at = 128 * threadIdx.x; at < bias_bytes; at += 128 * Warp::kSize) {
    ptx::prefetch_line(static_cast<const uint8_t*>(routing.bias.data) + at);
  }
  ptx::wait_for_previous_kernel();
  Router<Warp>(routing, blockIdx.x, route_scratch).run();
}

constexpr uint32_t kMostRankedExperts = 512, kMostRankedTokens = 128;

// An expert's key over its number, such that the greater is the better and no two are equal.
using Merit = int64_t;
constexpr Merit kNoMerit = INT64_MIN;

// How many of 32 are better.
JAXGGML_FN uint32_t rank_among(const Merit* others, Merit own) {
  uint32_t counts[4] = {};
#pragma unroll
  for (int i = 0; i < 32; ++i) counts[i % 4] += others[i] > own;
  return counts[0] + counts[1] + (counts[2] + counts[3]);
}

struct Ranking : Routing {
  Start start;
};

// Each warp's best experts go on to a final. Ranks are counted, so no choice waits for another.
__global__ void __launch_bounds__(kMostRankedExperts, 2)
    rank_experts(const __grid_constant__ Ranking a) {
  __shared__ alignas(16) Merit merits[kMostRankedExperts], finalists[kMostRankedExperts];
  __shared__ float logits[kMostRankedExperts], chosen[Warp::kSize];
  const uint32_t own = threadIdx.x, expert = min(own, a.experts - 1), token = blockIdx.x;
  ptx::let_next_kernel_start();
  if (a.start == Start::kEarly) ptx::wait_for_previous_kernel();
  const float bias = a.bias.data ? a.bias[expert] : 0;
  finalists[own] = kNoMerit;
  __syncthreads();
  ptx::wait_for_previous_kernel();

  const bool is_real = a.is_real(token);
  Scoring scoring{a.sigmoid};
  const float logit = logits[own] = a.logits[token * a.experts + expert];
  const Merit key = key_of(a.bias.data ? scoring(logit) + bias : logit);
  Merit merit = merits[own] = own < a.experts ? key << 32 | ~own : kNoMerit;
  __syncwarp();
  uint32_t rank = rank_among(merits + own / 32 * 32, merit);
  if (blockDim.x > Warp::kSize) {
    if (rank < a.used && own < a.experts) finalists[own / 32 * a.used + rank] = merit;
    __syncthreads();
    const uint32_t count = blockDim.x / 32 * a.used;
    merit = finalists[own], rank = 0;
#pragma unroll 1
    for (uint32_t i = 0; i < count && own < count; i += 32)
      rank += rank_among(finalists + i, merit);
  }
  if (merit != kNoMerit && rank < a.used) {
    const int32_t winner = ~uint32_t(merit);
    a.ids[token * a.used + rank] = is_real ? winner : -1;
    chosen[rank] = logits[winner];
  }
  __syncthreads();
  if (own >= Warp::kSize) return;

  // A softmax has no bias here, so the first is its peak.
  scoring.peak = chosen[0];
  if (!a.sigmoid && !a.normalize) {
    float total = 0;
    for (uint32_t i = own; i < a.experts; i += Warp::kSize) total += scoring(logits[i]);
    scoring.total = Warp::sum(total);
  }
  const float score = own < a.used ? scoring(chosen[own]) : 0;
  const float divisor = a.normalize ? Warp::sum(score) + kLeastScoreSum : 1;
  if (own < a.used) a.weights.store(token * a.used + own, a.scale * quotient(score, divisor));
}

bool suits_ranking(const Routing& routing) {
  const bool is_plain =
      routing.top_groups >= routing.groups && (routing.sigmoid || !routing.bias.data);
  return is_plain && routing.experts <= kMostRankedExperts && routing.used <= Warp::kSize &&
         routing.tokens <= kMostRankedTokens;
}

}  // namespace

void route(const Routing& routing, const Queue& queue) {
  if (suits_ranking(routing)) {
    const auto* kernel = reinterpret_cast<const void*>(rank_experts);
    prefer_max_shared_memory(kernel);
    const int threads = round_up(routing.experts, +Warp::kSize);
    Ranking ranking{routing, queue.start};
    return launch(kernel,
                  {.grid = dim3(routing.tokens), .threads = threads, .early = queue.early()},
                  queue.stream, ranking);
  }
  const size_t bytes = routing.scratch_words() * sizeof(int32_t);
  if (bytes > 48 << 10) throw std::invalid_argument("there are too many experts for this kernel");
  const auto* kernel = reinterpret_cast<const void*>(route_tokens);
  prefer_max_shared_memory(kernel);
  launch(kernel, {dim3(routing.tokens), Warp::kSize, int(bytes), queue.early()}, queue.stream,
         routing);
}

}  // namespace jaxggml::cuda
