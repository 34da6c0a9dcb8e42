// A thread block's work on one split in the streaming kernel. Its warps take the steps in turn.
// Each warp fetches, unpacks and multiplies its own steps, and synchronizes with the others only to
// merge at the end. It loads a step's values while it works on the keys, and the next keys while it
// works on the values.
#pragma once

#include "cuda/attention/cache_reader.cuh"
#include "cuda/attention/logit_rule.cuh"
#include "cuda/attention/partials.cuh"
#include "cuda/attention/queries.cuh"

namespace jaxggml::cuda {

struct alignas(16) RowState {
  float factor;
  Extent extent;
  LogitRule rule;
};
static_assert(sizeof(RowState) == kRowStateBytes);

JAXGGML_FN uint32_t barrier_of(const StreamPass& pass, uint32_t warp, uint32_t which) {
  return shared_start() + pass.barriers + 16 * warp + 8 * which;
}

template <class Engine, bool kBoxes>
class Streamer {
 public:
  JAXGGML_FN Streamer(const StreamPass& pass, const Split& split, uint32_t laps)
      : pass_(pass),
        split_(split),
        warp_(ptx::uniform(threadIdx.x / 32)),
        warps_(blockDim.x / 32),
        head_(pass.round.first_head + pass.round.heads.divmod(blockIdx.x).remainder),
        first_row_(pass.round.heads.divmod(blockIdx.x).quotient * kRows),
        rows_(min(pass.rows_of(split.window) - first_row_, kRows)),
        owner_(pass.owner_of(split.sequence)),
        keys_(reader_of(pass.k, pass.area.k, pass.key_boxes, 0, laps)),
        values_(reader_of(pass.v, pass.area.v, pass.value_boxes, 1, laps)) {}

  // Adds the steps that this warp takes to `laps`.
  JAXGGML_FN void run(uint32_t& laps) {
    const Steps steps = split_.for_rows(pass_, first_row_, first_row_ + rows_ - 1);
    uint32_t step = steps.first + warp_;
    const int32_t first_page = page_of(step);

    ptx::wait_for_previous_kernel();

    // Requested first, since behind the cache's bytes they would wait for microseconds.
    QueryValues query;
    if (warp_ < kRows * kQueryLanes / 32) query.load(pass_, query_of(threadIdx.x / kQueryLanes));
    int32_t place = place_in(first_page, step);
    if (step < steps.end) keys_.fetch(max(place, 0));
#pragma unroll 1
    for (uint32_t turn = warp_; turn < kRows * kQueryLanes / 32; turn += warps_) {
      const uint32_t row = (32 * turn + threadIdx.x % 32) / kQueryLanes;
      if (turn > warp_) query.load(pass_, query_of(row));
      stage(query, row);
    }
    __syncthreads();
    ptx::let_next_kernel_start();

    Engine engine;
    Softmax softmax[kOwnRows];
    const Steps plain = plain_steps();
#pragma unroll 1
    for (; step < steps.end; step += warps_, ++laps) {
      Scores scores = {};
      const int32_t next_page = page_of(step + warps_);
      keys_.wait();
      values_.fetch(max(place, 0));
      score(scores);
      scale(scores);
      const bool exists = place >= 0, is_plain = step >= plain.first && step < plain.end;
      const uint32_t hidden = exists && is_plain ? 0 : adjust(scores, step * kStep, exists);
      to_weights(scores, softmax, engine);
      values_.wait();
      place = place_in(next_page, step + warps_);
      if (step + warps_ < steps.end) keys_.fetch(max(place, 0));
      weigh(scores, hidden, softmax, engine);
    }
    leave_partials(softmax, engine);
    if constexpr (kBoxes) ptx::fence_bulk_copies();
    __syncthreads();
    merge_warps(std::clamp(steps.end - steps.first, 1u, warps_));
  }

 private:
  static constexpr uint32_t kRows = Engine::kRows, kStep = Engine::kStep;
  static constexpr int kStepLog2 = std::countr_zero(kStep);
  static constexpr int kOwnRows = Engine::kOwnRows, kOwnPositions = Engine::kOwnPositions;
  static constexpr uint32_t kQueries = kRows * kRowStateBytes;
  static constexpr uint32_t kPartialBytes = partial_floats(Engine::kColumns) * sizeof(float);
  using Scores = Engine::Scores;
  using Out = Engine::Out;
  using Copier = std::conditional_t<kBoxes, BoxCopier<kStep>, ChunkCopier<kStep>>;
  using Reader = CacheReader<kStep, Out, Copier>;
  static constexpr uint32_t kQueryLanes = Engine::kKeyColumns <= 256 ? 16 : 32;
  using QueryValues = QueryRow<kQueryLanes, Engine::kKeyColumns>;

  JAXGGML_FN static RowState& state_of(uint32_t row) {
    return shared_at<RowState>(shared_start() + row * kRowStateBytes);
  }

  JAXGGML_FN uint32_t area_of(uint32_t warp) const {
    return shared_start() + pass_.areas + warp * pass_.area.bytes;
  }

  // A page holds whole steps. Its id is asked for a step ahead, so that no fetch waits for it.
  JAXGGML_FN int32_t page_of(uint32_t step) const {
    return pass_.pages.table ? pass_.pages.page_of(owner_, step * kStep) : 0;
  }

  // The readers count steps from this cell. The loop is bound by its instructions, so a contiguous
  // cache is spared all other addressing.
  JAXGGML_FN uint32_t first_cell() const { return pass_.pages.table ? 0 : owner_ * pass_.capacity; }

  // A step as the readers count, or a negative number if its page is missing.
  JAXGGML_FN int32_t place_in(int32_t page, uint32_t step) const {
    if (!pass_.pages.table) return step;
    return pass_.pages.cell_in(page, step * kStep) >> kStepLog2;
  }

  JAXGGML_FN Reader reader_of(const Stack& stack, const CacheSlot& slot, const CUtensorMap& boxes,
                              uint32_t which, uint32_t laps) const {
    const Source source{stack, slot, area_of(warp_), first_cell(), head_};
    if constexpr (kBoxes) {
      return {source, {boxes, barrier_of(pass_, warp_, which), laps}, pass_.area.unpacked};
    } else {
      return {source, Copier(source), pass_.area.unpacked};
    }
  }

  // Rows past the tile's end repeat its last row.
  JAXGGML_FN Query query_of(uint32_t row) const {
    return pass_.query_at(split_.sequence, head_, first_row_ + min(row, rows_ - 1));
  }

  JAXGGML_FN void stage(const QueryValues& values, uint32_t row) const {
    const uint32_t to = shared_start() + kQueries + row * pass_.query_pitch;
    const auto put = [&](uint32_t chunk, uint4 bytes) {
      if (!keys_.has_fragments()) {
        shared_at<uint4>(to + 16 * chunk) = bytes;
        return;
      }
      // A thread reads word t of every chunk of a tile, and its keys are that tile's run t.
      const uint32_t first = to + chunk / 16 * 256 + chunk % 4 * 64 + chunk / 4 % 4 * 4;
      const uint32_t words[] = {bytes.x, bytes.y, bytes.z, bytes.w};
#pragma unroll
      for (int i = 0; i < 4; ++i) shared_at<uint32_t>(first + 16 * i) = words[i];
    };
    const float factor = values.template store<Out>(pass_.scale, pass_.area.k.type,
                                                    round_up(pass_.key_columns, 16u), put);
    const Query query = query_of(row);
    if (threadIdx.x % kQueryLanes == 0) {
      RowState& state = state_of(row);
      state.factor = factor;
      state.extent = split_.window.seen_by(query.token, query.token);
      if (pass_.adjusts_logits()) state.rule = {pass_, query};
    }
  }

  JAXGGML_FN void score(Scores& scores) const {
#pragma unroll 1
    for (uint32_t first = 0; first < keys_.columns(); first += Reader::kColumns) {
      const Tile queries{shared_start() + kQueries + first * uint32_t{sizeof(Out)},
                         pass_.query_pitch};
      Engine::score(scores, keys_, queries, first);
    }
  }

  // Those that need no `adjust`. Rows are in the order of their tokens, so all see what the first
  // and the last both see.
  JAXGGML_FN Steps plain_steps() const {
    const Extent first = state_of(0).extent, last = state_of(kRows - 1).extent;
    return {ceil_div<uint32_t>(last.first, +kStep),
            pass_.adjusts_logits() ? 0 : min(first.end, last.end) / kStep};
  }

  JAXGGML_FN static void scale(Scores& x) {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const float factor = state_of(Engine::row_of(r)).factor;
#pragma unroll
      for (float& logit : x[r]) logit *= factor;
    }
  }

  // Gives a bit for each logit that is hidden.
  JAXGGML_FN uint32_t adjust(Scores& x, int32_t start, bool exists) const {
    uint32_t hidden = 0;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const RowState state = state_of(Engine::row_of(r));
      const auto position = [&](int i) { return start + Engine::position_of(i); };
      state.rule.apply(pass_, x[r], position);
#pragma unroll
      for (int i = 0; i < kOwnPositions; ++i) {
        if (!exists || !state.extent.has(position(i))) x[r][i] = -INFINITY;
        hidden |= (x[r][i] == -INFINITY) << (r * kOwnPositions + i);
      }
    }
    return hidden;
  }

  // The lanes of a row share its peak, but each keeps its own part of the sum.
  JAXGGML_FN static void to_weights(Scores& x, Softmax (&softmax)[kOwnRows], Engine& engine) {
    float peaks[kOwnRows];
    bool rises = false;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      peaks[r] = softmax[r].peak;
#pragma unroll
      for (const float logit : x[r]) peaks[r] = fmaxf(peaks[r], logit);
      rises |= peaks[r] - softmax[r].peak > kPeakSlack;
    }
    if (__any_sync(~0u, rises)) {
#pragma unroll
      for (int r = 0; r < kOwnRows; ++r) {
        const float peak = max_of_lanes<4>(peaks[r]);
        const float kept = fast_exp(softmax[r].peak - Softmax::base(peak));
        softmax[r] = {peak, softmax[r].sum * kept};
#pragma unroll
        for (float& sum : engine.sums[r]) sum *= kept;
      }
    }
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
#pragma unroll
      for (float& logit : x[r]) {
        softmax[r].sum += logit = fast_exp(logit - Softmax::base(softmax[r].peak));
      }
    }
  }

  JAXGGML_FN void weigh(const Scores& weights, uint32_t hidden, Softmax (&softmax)[kOwnRows],
                        Engine& engine) const {
    const bool hides = __any_sync(~0u, hidden);
    uint32_t spoilt = 0;
#pragma unroll
    for (int first = 0; first < Engine::kColumns; first += Reader::kColumns) {
      if (first > 0 && first >= values_.columns()) break;
      const Tile tile = values_.tile(first);
      if (hides) spoilt |= values_.scrub_tile(tile, first);
      engine.weigh(weights, tile, first, values_.is_half());
    }
    if (!spoilt) return;
    // A row that sees a value which `scrub` cleared must still come out as NaN.
#pragma unroll
    for (int i = 0; i < kOwnRows * kOwnPositions; ++i) {
      if (spoilt >> Engine::position_of(i % kOwnPositions) & ~hidden >> i & 1) {
        softmax[i / kOwnPositions].sum = NAN;
      }
    }
  }

  JAXGGML_FN float* partial_of(uint32_t warp, uint32_t row) const {
    return &shared_at<float>(area_of(warp) + row * kPartialBytes);
  }

  JAXGGML_FN void leave_partials(const Softmax (&softmax)[kOwnRows], const Engine& engine) const {
    __syncwarp();
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      float* partial = partial_of(warp_, Engine::row_of(r));
      const float sum = sum_of_lanes<4>(softmax[r].sum);
      if (threadIdx.x % 32 < 4) *reinterpret_cast<float2*>(partial) = {softmax[r].peak, sum};
#pragma unroll
      for (int i = 0; i < Engine::kOwnColumns; ++i) {
        partial[kPartialHeadFloats + Engine::column_of(i)] = engine.sums[r][i];
      }
    }
  }

  JAXGGML_FN void merge_warps(uint32_t busy_warps) const {
    using WarpMerge = Merge<128 / std::min(Engine::kColumns, 128)>;
    constexpr uint32_t kRowTasks = Engine::kColumns / WarpMerge::kColumns;
#pragma unroll 1
    for (uint32_t task = warp_; task < rows_ * kRowTasks; task += warps_) {
      const uint32_t row = task / kRowTasks, column = task % kRowTasks * WarpMerge::kColumns;
      if (column >= pass_.value_columns) continue;
      const WarpMerge merge(busy_warps, column,
                            [&](uint32_t warp) { return partial_of(warp, row); });
      if (split_.whole) {
        merge.store_result(pass_, query_of(row));
      } else {
        merge.store_partial(pass_,
                            partial_at(pass_, blockIdx.z, split_.slot, head_, first_row_ + row));
      }
    }
  }

  const StreamPass& pass_;
  const Split split_;
  const uint32_t warp_, warps_, head_, first_row_, rows_, owner_;
  Reader keys_, values_;
};

}  // namespace jaxggml::cuda
