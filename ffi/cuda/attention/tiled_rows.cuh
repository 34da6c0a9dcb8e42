// The tiled kernel's consumer warps, each of which computes attention for 16 rows.
#pragma once

#include "cuda/attention/logit_rule.cuh"
#include "cuda/attention/partials.cuh"
#include "cuda/attention/queries.cuh"
#include "cuda/mma_ptx.cuh"
#include "cuda/ring.cuh"

namespace jaxggml::cuda {

// A thread block has just one split, since each pool is one sequence.
struct TileWork {
  Split split{};
  uint32_t head, first_row;
  Steps steps{};
  bool exists = false;

  JAXGGML_FN explicit TileWork(const TiledPass& pass) {
    // Later rows see more, so they go first, and the cheapest fill the last wave.
    const auto [tile, in_round] = pass.round.heads.divmod(gridDim.x - 1 - blockIdx.x);
    head = pass.round.first_head + in_round;
    first_row = tile * kTiledRows;
    SequencePool(pass, blockIdx.z).for_each_split(blockIdx.y, [&](const Split& own) {
      split = own;
      steps = own.for_rows(pass, first_row, min(first_row + kTiledRows, pass.rows) - 1);
      exists = true;
    });
  }
};

// A thread's two rows. Unless they are adjusted, its logits stay unscaled until the exponential.
template <class Engine>
class RowPair {
 public:
  JAXGGML_FN RowPair(const TiledPass& pass, const TileWork& work, uint32_t warp)
      : pass_(pass), work_(work), warp_(warp) {}

  JAXGGML_FN void stage_queries() {
    QueryRow<4, Engine::kKeyColumns> queries[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) queries[r].load(pass_, query_of(r));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      factor_[r] = queries[r].template store<__nv_bfloat16>(
          pass_.scale, Engine::kKeyFactors, Engine::kKeyColumns, [&](uint32_t chunk, uint4 bytes) {
            shared_at<uint4>(shared_start() + chunk / 8 * Engine::kQueryPanelBytes +
                             in_tile(r) * kPanelRowBytes + 16 * swizzle(chunk % 8, in_tile(r))) =
                bytes;
          });
      extent_[r] = work_.split.window.seen_by(query_of(r).token, query_of(r).token);
    }
    common_ = {__reduce_max_sync(~0u, max(extent_[0].first, extent_[1].first)),
               __reduce_min_sync(~0u, min(extent_[0].end, extent_[1].end))};
    if constexpr (Engine::kWarpgroups) {
      ptx::fence_bulk_copies();
      ptx::sync_at<128>(2 + warp_ / 4);
    } else {
      __syncwarp();
    }
  }

  template <bool kAdjusts>
  JAXGGML_FN void attend_in_turn(Ring keys, Ring values) {
#pragma unroll 1
    for (uint32_t step = work_.steps.first; step < work_.steps.end; ++step) {
      keys.wait_until_full();
      start_scores(keys);
      finish_scores<0>(keys);
      adopt(to_weights<kAdjusts>(step));
      start_sums(values);
      finish_sums(values);
    }
  }

  // Each step's softmax runs while the tensor cores weigh the values of the step before.
  JAXGGML_FN void attend_overlapped(Ring keys, Ring values) {
    const auto [first, end] = work_.steps;
    if (first == end) return;
    const auto wait_for_keys = [&](uint32_t step) {
      if (step < end) keys.wait_until_full();
    };
    wait_for_keys(first);
    start_scores(keys);
    finish_scores<0>(keys);
    to_weights<false>(first);
    adopt({});
    wait_for_keys(first + 1);
#pragma unroll 1
    for (uint32_t step = first + 1; step < end; ++step) {
      start_scores(keys);
      start_sums(values);
      finish_scores<1>(keys);
      const Rescaling rescaling = to_weights<false>(step);
      // Here, this branch also keeps ptxas from moving the exponentials behind the next wait.
      wait_for_keys(step + 1);
      finish_sums(values);
      adopt(rescaling);
    }
    start_sums(values);
    finish_sums(values);
  }

  JAXGGML_FN void store() const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Softmax softmax{softmax_[r].peak * (pass_.adjusts_logits() ? 1 : factor_[r]),
                            sum_of_lanes<1, 4>(softmax_[r].sum)};
      const uint32_t row = work_.first_row + in_tile(r);
      if (row >= pass_.rows) continue;
      const bool leads = threadIdx.x % 4 == 0;
      if (work_.split.whole) {
        const float factor = softmax.finish(pass_, query_of(r), leads);
        store_results<8>(pass_, query_of(r), factor,
                         [&](auto visit) JAXGGML_INLINE { for_each_eight(r, visit); });
      } else {
        float* partial = partial_at(pass_, blockIdx.z, work_.split.slot, work_.head, row);
        if (leads) *reinterpret_cast<float2*>(partial) = {softmax.peak, softmax.sum};
        for_each_eight(r, [&](uint32_t column, const float (&x)[8]) {
          if (column >= round_up(pass_.value_columns, kMergeColumns)) return;
          auto* to = reinterpret_cast<float4*>(partial + kPartialHeadFloats + column);
          to[0] = {x[0], x[1], x[2], x[3]}, to[1] = {x[4], x[5], x[6], x[7]};
        });
      }
    }
  }

 private:
  static constexpr int kStep = Engine::kStep, kOwn = kStep / 4;

  struct Rescaling {
    bool needed;
    float kept[2];
  };

  JAXGGML_FN static int index_of(int r, int own) { return own / 2 * 4 + 2 * r + own % 2; }
  JAXGGML_FN uint32_t in_tile(int r) const { return 16 * warp_ + 8 * r + threadIdx.x % 32 / 4; }

  // Rows past the tile's end repeat its last row.
  JAXGGML_FN Query query_of(int r) const {
    return pass_.query_at(work_.split.sequence, work_.head,
                          min(work_.first_row + in_tile(r), pass_.rows - 1));
  }

  JAXGGML_FN static void release(Ring& ring) {
    if (!Engine::kWarpgroups || threadIdx.x % 32 == 0) ptx::arrive(ring.free());
    ring.advance();
  }

  JAXGGML_FN void start_scores(const Ring& keys) {
    engine_.start_scores(shared_start(), shared_start() + keys.offset(), warp_);
  }

  template <int kRunning>
  JAXGGML_FN void finish_scores(Ring& keys) {
    engine_.template finish_scores<kRunning>();
    release(keys);
  }

  JAXGGML_FN void start_sums(const Ring& values) {
    values.wait_until_full();
    engine_.start_sums(shared_start() + values.offset());
  }

  JAXGGML_FN void finish_sums(Ring& values) {
    engine_.finish_sums();
    release(values);
  }

  template <bool kAdjusts>
  JAXGGML_FN void to_logits(int32_t start) {
    const auto distance = [](int own) { return own / 2 * 8 + own % 2; };
    const int32_t first = start + threadIdx.x % 4 * 2;
    if constexpr (kAdjusts) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float x[kOwn];
#pragma unroll
        for (int i = 0; i < kOwn; ++i) x[i] = engine_.scores[index_of(r, i)] * factor_[r];
        LogitRule(pass_, query_of(r)).apply(pass_, x, [&](int i) { return first + distance(i); });
#pragma unroll
        for (int i = 0; i < kOwn; ++i) engine_.scores[index_of(r, i)] = x[i];
      }
    }
    if (start >= common_.first && start + kStep <= common_.end) [[likely]]
      return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Extent seen{extent_[r].first - first, extent_[r].end - first};
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (!seen.has(distance(i))) engine_.scores[index_of(r, i)] = -INFINITY;
      }
    }
  }

  template <bool kAdjusts>
  JAXGGML_FN Rescaling to_weights(uint32_t step) {
    const auto unit = [&](int r) { return kAdjusts ? 1 : factor_[r]; };
    to_logits<kAdjusts>(step * kStep);
    float peaks[2];
    bool rises = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      peaks[r] = softmax_[r].peak;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) peaks[r] = fmaxf(peaks[r], engine_.scores[index_of(r, i)]);
      rises |= (peaks[r] - softmax_[r].peak) * unit(r) > kPeakSlack;
    }
    Rescaling rescaling{bool(__any_sync(~0u, rises))};
    if (rescaling.needed) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float peak = max_of_lanes<1, 4>(peaks[r]);
        rescaling.kept[r] = fast_exp((softmax_[r].peak - Softmax::base(peak)) * unit(r));
        softmax_[r] = {peak, softmax_[r].sum * rescaling.kept[r]};
      }
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float base = Softmax::base(softmax_[r].peak), gain = unit(r) * kLog2E;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        float& x = engine_.scores[index_of(r, i)];
        softmax_[r].sum += x = fast_exp2((x - base) * gain);
      }
    }
    return rescaling;
  }

  // Readies the sums and the new weights for each other.
  JAXGGML_FN void adopt(const Rescaling& rescaling) {
    if (rescaling.needed) {
#pragma unroll
      for (int i = 0; i < Engine::kValueColumns / 2; ++i)
        engine_.sums[i] *= rescaling.kept[i / 2 % 2];
    }
#pragma unroll
    for (int i = 0; i < kStep / 4; ++i) {
      engine_.weights[i] = bfloat_pair(engine_.scores[2 * i], engine_.scores[2 * i + 1]);
    }
  }

  // Pack has ordered the values' columns so that a thread's eight of every 32 are neighbours.
  JAXGGML_FN void for_each_eight(int r, auto visit) const {
#pragma unroll
    for (int first = 0; first < Engine::kValueColumns; first += 32) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = engine_.sums[index_of(r, first / 4 + i)];
      visit(first + threadIdx.x % 4 * 8, values);
    }
  }

  const TiledPass& pass_;
  const TileWork work_;
  const uint32_t warp_;
  Engine engine_;
  Softmax softmax_[2];
  float factor_[2];
  Extent extent_[2];
  Extent common_;  // What all of the warp's rows see.
};

}  // namespace jaxggml::cuda
