// Ranks one token's experts, with a whole thread block. Each warp's best experts go on to a final.
// Ranks are counted, so no choice waits for another.
#pragma once

#include "core/router.h"
#include "cuda/ranking.h"
#include "cuda/warp.cuh"

namespace jaxggml::cuda {

class Ranking {
  // An expert's key over its number, such that the greater is the better and no two are equal.
  using Merit = int64_t;
  static constexpr Merit kNoMerit = INT64_MIN;

 public:
  // It reads only the bias, so it can be made before the logits are there.
  JAXGGML_FN Ranking(const Routing& routing, uint32_t token, uint8_t* shared)
      : a_(routing),
        token_(token),
        threads_(ranking_threads(routing)),
        shared_(shared),
        bias_(a_.bias.data ? a_.bias[expert()] : 0) {
    if (threadIdx.x < threads_) finalists()[threadIdx.x] = kNoMerit;
    __syncthreads();
  }

  // Gives the id in that place.
  JAXGGML_FN int32_t rank(uint32_t place) const {
    const uint32_t own = threadIdx.x;
    const bool is_real = a_.is_real(token_);
    Merit merit = kNoMerit;
    uint32_t rank = 0;
    if (own < threads_) {
      const float logit = logits()[own] = a_.logits[token_ * a_.experts + expert()];
      const Merit key = key_of(a_.bias.data ? Scoring{a_.sigmoid}(logit) + bias_ : logit);
      merit = merits()[own] = own < a_.experts ? key << 32 | ~own : kNoMerit;
      __syncwarp();
      rank = rank_among(merits() + own / 32 * 32, merit);
    }
    if (threads_ > Warp::kSize) {
      if (rank < a_.used && own < a_.experts) finalists()[own / 32 * a_.used + rank] = merit;
      __syncthreads();
      const uint32_t count = threads_ / 32 * a_.used;
      merit = own < count ? finalists()[own] : kNoMerit, rank = 0;
#pragma unroll 1
      for (uint32_t i = 0; i < count && own < count; i += 32)
        rank += rank_among(finalists() + i, merit);
    }
    if (merit != kNoMerit && rank < a_.used) winners()[rank] = ~uint32_t(merit);
    __syncthreads();
    return is_real ? winners()[place] : -1;
  }

  // Afterwards, by one warp: writes the ids and the weights.
  JAXGGML_FN void store() const {
    const uint32_t own = Warp::rank(), winner = winners()[min(own, a_.used - 1)];
    // A softmax has no bias here, so the first is its peak.
    Scoring scoring{a_.sigmoid};
    scoring.peak = logits()[winners()[0]];
    if (!a_.sigmoid && !a_.normalize) {
      float total = 0;
#pragma unroll 1
      for (uint32_t i = own; i < a_.experts; i += Warp::kSize) total += scoring(logits()[i]);
      scoring.total = Warp::sum(total);
    }
    const float score = own < a_.used ? scoring(logits()[winner]) : 0;
    const float divisor = a_.normalize ? Warp::sum(score) + kLeastScoreSum : 1;
    if (own >= a_.used) return;
    a_.ids[token_ * a_.used + own] = a_.is_real(token_) ? int32_t(winner) : -1;
    a_.weights.store(token_ * a_.used + own, a_.scale * quotient(score, divisor));
  }

 private:
  // How many of 32 are better.
  JAXGGML_FN static uint32_t rank_among(const Merit* others, Merit own) {
    uint32_t counts[4] = {};
#pragma unroll
    for (int i = 0; i < 32; i += 2) {
      const longlong2 two = *reinterpret_cast<const longlong2*>(others + i);
      counts[i % 4] += two.x > own, counts[i % 4 + 1] += two.y > own;
    }
    return counts[0] + counts[1] + (counts[2] + counts[3]);
  }

  JAXGGML_FN uint32_t expert() const { return min(threadIdx.x, a_.experts - 1); }
  JAXGGML_FN Merit* merits() const { return reinterpret_cast<Merit*>(shared_); }
  JAXGGML_FN Merit* finalists() const { return merits() + threads_; }
  JAXGGML_FN float* logits() const { return reinterpret_cast<float*>(finalists() + threads_); }
  JAXGGML_FN int32_t* winners() const { return reinterpret_cast<int32_t*>(logits() + threads_); }

  const Routing& a_;
  const uint32_t token_, threads_;
  uint8_t* const shared_;
  const float bias_;
};

}  // namespace jaxggml::cuda
