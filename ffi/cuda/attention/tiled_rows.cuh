// The tiled kernels' consumer warps, each of which computes attention for 16 rows.
#pragma once

#include "cuda/attention/logit_rule.cuh"
#include "cuda/attention/partials.cuh"
#include "cuda/attention/queries.cuh"
#include "cuda/attention/tile_work.cuh"
#include "cuda/mma_ptx.cuh"
#include "cuda/ring.cuh"

namespace jaxggml::cuda {

// What lies between a product and its exponential. Each way has a *unit*, by which its scores are
// multiplied only in the exponential, where that is free.
enum class Logits {
  kPlain,     // The products themselves.
  kCapped,    // Their hyperbolic tangents.
  kAdjusted,  // All of LogitRule, and missing pages.
};

// A thread's two rows.
template <class Engine>
class RowPair {
 public:
  JAXGGML_FN RowPair(const TiledPass& pass, const TileWork& work, uint32_t warp)
      : pass_(pass), work_(work), warp_(warp) {}

  JAXGGML_FN void stage_queries() {
    // A direct kernel's other warps may still be reading the queries of the split before.
    if constexpr (!Engine::kPacked) sync_sharers();
    const bool adjusts = pass_.mask || pass_.bias.data || pass_.distance_bias;
    has_gaps_ = work_.has_gaps(pass_);
    logits_ = adjusts || has_gaps_ ? Logits::kAdjusted
              : pass_.softcap      ? Logits::kCapped
                                   : Logits::kPlain;
    if constexpr (!Engine::kPacked) ptx::wait_for_previous_kernel();
    if constexpr (Engine::kWide) {
      stage_wide_queries();
    } else {
      QueryRow<4, Engine::kKeyColumns> queries[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) queries[r].load(pass_, query_of(r));
#pragma unroll
      for (int r = 0; r < 2; ++r) factor_[r] = stage(queries[r], in_tile(r));
    }
#pragma unroll
    for (int r = 0; r < 2; ++r)
      extent_[r] = work_.split.window.seen_by(query_of(r).token, query_of(r).token);
    common_ = {__reduce_max_sync(~0u, max(extent_[0].first, extent_[1].first)),
               __reduce_min_sync(~0u, min(extent_[0].end, extent_[1].end))};
    if constexpr (Engine::kWarpgroups) ptx::fence_bulk_copies();
    sync_sharers();
#pragma unroll
    for (int r = 0; r < 2 && Engine::kWide; ++r) factor_[r] = shared_factor(in_tile(r));
  }

  // From a ring of packed keys and one of packed values.
  JAXGGML_FN void attend(Ring keys, Ring values) {
    if (attend_overlapped(keys, values)) return;
#pragma unroll 1
    for (uint32_t step = work_.steps.first; step < work_.steps.end; ++step) {
      keys.wait_until_full();
      start_scores(keys);
      finish_scores<0>(keys);
      adopt(Engine::kWarpgroups ? to_weights<Logits::kAdjusted>(step) : to_any_weights(step));
      start_sums(values);
      finish_sums(values);
    }
  }

  // From a ring whose slots hold both. Overlapping needs three steps in it at once.
  JAXGGML_FN void attend(Ring& ring, uint32_t slots) {
    Ring keys = ring;
    if (slots >= 3 && attend_overlapped(keys, ring)) return;
#pragma unroll 1
    for (uint32_t step = work_.steps.first; step < work_.steps.end; ++step) {
      keys.wait_until_full();
      start_scores(keys);
      finish_scores<0>(keys);
      adopt(to_any_weights(step));
      start_sums(ring);
      finish_sums(ring);
    }
  }

  JAXGGML_FN void store() {
    if (!Engine::kPacked && work_.split.whole) gather_eights();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const Softmax softmax{softmax_[r].peak * unit(logits_, r),
                            sum_of_lanes<1, 4>(softmax_[r].sum)};
      const uint32_t row = work_.first_row + in_tile(r);
      if (row >= row_count()) continue;
      const bool leads = threadIdx.x % 4 == 0 && Engine::first_column(warp_) == 0;
      if (work_.split.whole) {
        const float factor = softmax.finish(pass_, query_of(r), leads);
        store_results<8>(pass_, query_of(r), factor,
                         [&](auto visit) JAXGGML_INLINE { for_each_eight(r, visit); });
      } else {
        float* partial = partial_at(pass_, blockIdx.z, work_.split.slot, work_.head, row);
        if (leads) *reinterpret_cast<float2*>(partial) = {softmax.peak, softmax.sum};
        store_partial_sums(r, partial + kPartialHeadFloats);
      }
    }
  }

 private:
  static constexpr int kStep = Engine::kStep, kOwn = kStep / 4;

  static constexpr float kLargestAddend = 256;  // Its rounding changes a weight by 2^-17 at most.

  struct Rescaling {
    bool needed;
    float kept[2];
  };

  JAXGGML_FN static int index_of(int r, int own) { return own / 2 * 4 + 2 * r + own % 2; }
  JAXGGML_FN uint32_t in_tile(int r) const {
    return Engine::first_row(warp_) + 8 * r + threadIdx.x % 32 / 4;
  }

  // Pieces are never packed.
  JAXGGML_FN uint32_t row_count() const {
    return Engine::kPacked ? pass_.rows : pass_.rows_of(work_.split.window);
  }

  // Rows past the tile's end repeat its last row.
  JAXGGML_FN Query query_in_tile(uint32_t row) const {
    return pass_.query_at(work_.split.sequence, work_.head,
                          min(work_.first_row + row, row_count() - 1));
  }

  JAXGGML_FN Query query_of(int r) const { return query_in_tile(in_tile(r)); }

  JAXGGML_FN float unit(Logits logits, int r) const {
    return logits == Logits::kPlain ? factor_[r] : logits == Logits::kCapped ? pass_.softcap : 1;
  }

  JAXGGML_FN float gain(Logits logits, int r) const { return unit(logits, r) * kLog2E; }

  // With the warps that multiply the same queries.
  JAXGGML_FN void sync_sharers() const {
    if constexpr (Engine::kWide) {
      ptx::sync_first<32 * kRowWarps>();
    } else if constexpr (Engine::kWarpgroups) {
      ptx::sync_at<128>(2 + warp_ / 4);
    } else {
      __syncwarp();
    }
  }

  // Gives the query's factor.
  JAXGGML_FN float stage(const auto& query, uint32_t row) const {
    return query.template store<__nv_bfloat16>(
        pass_.scale, Engine::kKeyFactors, Engine::kKeyColumns, [&](uint32_t chunk, uint4 bytes) {
          shared_at<uint4>(shared_start() + Engine::Queries::offset_of(row, chunk)) = bytes;
        });
  }

  JAXGGML_FN float& shared_factor(uint32_t row) const {
    return shared_at<float>(shared_start() + pass_.query_factors + row * sizeof(float));
  }

  // Four lanes have too few registers for such a query, so sixteen take each.
  JAXGGML_FN void stage_wide_queries() const {
    constexpr uint32_t kRowsAtOnce = 2 * kRowWarps;
    uint32_t base = 0;
#pragma unroll 1
    for (; base < min(row_count() - work_.first_row, +Engine::kRows); base += 2 * kRowsAtOnce) {
      const auto row = [&](int i) { return base + i * kRowsAtOnce + threadIdx.x / 16; };
      QueryRow<16, Engine::kKeyColumns> queries[2];
#pragma unroll
      for (int i = 0; i < 2; ++i) queries[i].load(pass_, query_in_tile(row(i)));
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float factor = stage(queries[i], row(i));
        if (threadIdx.x % 16 == 0) shared_factor(row(i)) = factor;
      }
    }
    // In decoding, half of the tile often has no queries. Zeros there are quicker than repeats.
#pragma unroll 1
    for (uint32_t row = base + threadIdx.x / 8; row < Engine::kRows; row += 4 * kRowWarps) {
#pragma unroll
      for (uint32_t chunk = 0; chunk < Engine::kKeyColumns / 8; chunk += 8) {
        shared_at<uint4>(shared_start() +
                         Engine::Queries::offset_of(row, chunk + threadIdx.x % 8)) = {};
      }
      if (threadIdx.x % 8 == 0) shared_factor(row) = 1;
    }
  }

  // False if it cannot be done.
  JAXGGML_FN bool attend_overlapped(Ring& keys, Ring& values) {
    if constexpr (Engine::kWarpgroups) {
      if (logits_ == Logits::kPlain) overlap_steps<Logits::kPlain>(keys, values);
      if (logits_ == Logits::kCapped) overlap_steps<Logits::kCapped>(keys, values);
    }
    return Engine::kWarpgroups && logits_ != Logits::kAdjusted;
  }

  // Each step's softmax runs while the tensor cores weigh the values of the step before.
  template <Logits kLogits>
  JAXGGML_FN void overlap_steps(Ring& keys, Ring& values) {
    const auto [first, end] = work_.steps;
    if (first == end) return;
    const auto wait_for_keys = [&](uint32_t step) {
      if (step < end) keys.wait_until_full();
    };
    wait_for_keys(first);
    start_scores(keys);
    finish_scores<0>(keys);
    to_weights<kLogits>(first);
    adopt({});
    wait_for_keys(first + 1);
#pragma unroll 1
    for (uint32_t step = first + 1; step < end; ++step) {
      start_scores(keys);
      start_sums(values);
      finish_scores<1>(keys);
      const Rescaling rescaling = to_weights<kLogits>(step);
      // Here, this branch also keeps ptxas from moving the exponentials behind the next wait.
      wait_for_keys(step + 1);
      finish_sums(values);
      adopt(rescaling);
    }
    start_sums(values);
    finish_sums(values);
  }

  JAXGGML_FN static void release(Ring& ring) {
    if (!Engine::kWarpgroups || threadIdx.x % 32 == 0) ptx::arrive(ring.free());
    ring.advance();
  }

  JAXGGML_FN void start_scores(const Ring& keys) {
    engine_.start_scores(shared_start(), shared_start() + keys.offset(), warp_);
  }

  // A direct kernel's slot is released with its values.
  template <int kRunning>
  JAXGGML_FN void finish_scores(Ring& keys) {
    engine_.template finish_scores<kRunning>();
    Engine::kPacked ? release(keys) : keys.advance();
    add_traded_scores();
  }

  // The two warps that have the same wide rows add up their parts of the scores, half at a time.
  // A thread writes where it has just read, so one barrier for each half is enough.
  JAXGGML_FN void add_traded_scores() {
    if constexpr (Engine::kWide) {
      static_assert(2 * kOwn * 32 * kRowWarps * sizeof(float) == 2 * kTradedBytes);
      const auto four = [&](uint32_t partner, int i) -> float4& {
        const uint32_t thread = threadIdx.x ^ partner * 128;
        return shared_at<float4>(shared_start() + pass_.traded + i * kTradedBytes / 2 +
                                 16 * thread);
      };
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* x = engine_.scores + 8 * half;
        four(half, 0) = {x[0], x[1], x[2], x[3]}, four(half, 1) = {x[4], x[5], x[6], x[7]};
        ptx::sync_at<64>(2 + warp_ % 4);
#pragma unroll
        for (int i = 0; i < 2; ++i, x += 4) {
          const float4 other = four(1 - half, i);
          x[0] += other.x, x[1] += other.y, x[2] += other.z, x[3] += other.w;
        }
      }
    }
  }

  JAXGGML_FN void start_sums(const Ring& values) {
    if constexpr (Engine::kPacked) values.wait_until_full();
    engine_.start_sums(shared_start() + values.offset() + Engine::kValuesInSlot +
                       Engine::first_column(warp_) / kPanelColumns * Engine::kPanelBytes);
  }

  JAXGGML_FN void finish_sums(Ring& values) {
    engine_.finish_sums();
    release(values);
  }

  template <Logits kLogits>
  JAXGGML_FN void to_logits(int32_t start) {
    const auto distance = [](int own) { return own / 2 * 8 + own % 2; };
    const int32_t first = start + threadIdx.x % 4 * 2;
    if constexpr (kLogits == Logits::kCapped) {
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i) {
        engine_.scores[i] = fast_tanh(engine_.scores[i] * (factor_[i / 2 % 2] * pass_.per_softcap));
      }
    } else if constexpr (kLogits == Logits::kAdjusted) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        float x[kOwn];
#pragma unroll
        for (int i = 0; i < kOwn; ++i) x[i] = engine_.scores[index_of(r, i)] * factor_[r];
        LogitRule(pass_, query_of(r)).apply(pass_, x, [&](int i) { return first + distance(i); });
#pragma unroll
        for (int i = 0; i < kOwn; ++i) engine_.scores[index_of(r, i)] = x[i];
      }
      if (has_gaps_) hide_gaps(start);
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

  JAXGGML_FN void hide_gaps(int32_t start) {
    const uint32_t owner = pass_.owner_of(work_.split.sequence);
#pragma unroll
    for (int run = 0; run < kStep; run += kPackStep) {
      if (pass_.pages.cell_of(owner, start + run) != Pages::kNoCell) continue;
#pragma unroll
      for (int i = 0; i < kPackStep / 2; ++i) engine_.scores[run / 2 + i] = -INFINITY;
    }
  }

  JAXGGML_FN Rescaling to_any_weights(uint32_t step) {
    if (logits_ == Logits::kCapped) to_logits<Logits::kCapped>(step * kStep);
    if (logits_ == Logits::kAdjusted) to_logits<Logits::kAdjusted>(step * kStep);
    if (logits_ == Logits::kPlain) to_logits<Logits::kPlain>(step * kStep);
    return exponentiate(logits_);
  }

  template <Logits kLogits>
  JAXGGML_FN Rescaling to_weights(uint32_t step) {
    to_logits<kLogits>(step * kStep);
    return exponentiate(kLogits);
  }

  JAXGGML_FN Rescaling exponentiate(Logits logits) {
    float peaks[2];
    bool rises = false;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      peaks[r] = softmax_[r].peak;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) peaks[r] = fmaxf(peaks[r], engine_.scores[index_of(r, i)]);
      rises |= (peaks[r] - softmax_[r].peak) * unit(logits, r) > kPeakSlack;
    }
    Rescaling rescaling{bool(__any_sync(~0u, rises))};
    if (rescaling.needed) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float peak = max_of_lanes<1, 4>(peaks[r]);
        rescaling.kept[r] = fast_exp((softmax_[r].peak - Softmax::base(peak)) * unit(logits, r));
        softmax_[r] = {peak, softmax_[r].sum * rescaling.kept[r]};
      }
    }
    // One multiply-add takes a score to its exponent. The addend's rounding would spoil huge
    // logits, so from those the base is subtracted first.
    float addends[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) addends[r] = -Softmax::base(softmax_[r].peak) * gain(logits, r);
    if (fmaxf(fabsf(addends[0]), fabsf(addends[1])) > kLargestAddend) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i)
        engine_.scores[i] -= Softmax::base(softmax_[i / 2 % 2].peak);
      addends[0] = addends[1] = 0;
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) {
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        float& x = engine_.scores[index_of(r, i)];
        softmax_[r].sum += x = fast_exp2(fmaf(x, gain(logits, r), addends[r]));
      }
    }
    return rescaling;
  }

  // Readies the sums and the new weights for each other.
  JAXGGML_FN void adopt(const Rescaling& rescaling) {
    if (rescaling.needed) {
#pragma unroll
      for (int i = 0; i < Engine::kOwnColumns / 2; ++i)
        engine_.sums[i] *= rescaling.kept[i / 2 % 2];
    }
#pragma unroll
    for (int i = 0; i < kStep / 4; ++i) {
      engine_.weights[i] =
          pair_of<Engine::kValueFactors>(engine_.scores[2 * i], engine_.scores[2 * i + 1]);
    }
  }

  // Of every 32 columns, each of a row's four lanes has one pair of each eight. They trade those
  // for eight neighbours, as a transposition of 4 by 4. Packed values come in an order that spares
  // this.
  JAXGGML_FN void gather_eights() {
#pragma unroll
    for (int bit = 1; bit < 4; bit *= 2) {
      const bool is_upper = threadIdx.x & bit;
#pragma unroll
      for (int i = 0; i < Engine::kOwnColumns / 2; ++i) {
        if (i / 4 & bit) continue;
        float &lower = engine_.sums[i], &upper = engine_.sums[i + 4 * bit];
        const float traded = __shfl_xor_sync(~0u, is_upper ? lower : upper, bit);
        lower = is_upper ? traded : lower, upper = is_upper ? upper : traded;
      }
    }
  }

  // As they lie in the registers, in pairs. The packed values' order puts a lane's four together.
  JAXGGML_FN void store_partial_sums(int r, float* row) const {
    const uint32_t lane = threadIdx.x % 4;
#pragma unroll
    for (int first = 0; first < Engine::kOwnColumns; first += 32) {
      const uint32_t column = Engine::first_column(warp_) + first;
      if (column >= pass_.value_columns) break;
      auto* pairs = reinterpret_cast<float2*>(row + column);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* x = engine_.sums + index_of(r, first / 4 + 2 * i);
        pairs[Engine::kPacked ? 4 * lane + i : 4 * i + lane] = {x[0], x[1]};
      }
    }
  }

  JAXGGML_FN void for_each_eight(int r, auto visit) const {
#pragma unroll
    for (int first = 0; first < Engine::kOwnColumns; first += 32) {
      float values[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = engine_.sums[index_of(r, first / 4 + i)];
      visit(Engine::first_column(warp_) + first + threadIdx.x % 4 * 8, values);
    }
  }

  const TiledPass& pass_;
  const TileWork work_;
  const uint32_t warp_;
  Logits logits_;
  bool has_gaps_;
  Engine engine_;
  Softmax softmax_[2];
  float factor_[2];
  Extent extent_[2];
  Extent common_;  // What all of the warp's rows see.
};

}  // namespace jaxggml::cuda
