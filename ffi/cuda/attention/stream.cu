// The streaming kernel, for few rows. The warps of a thread block take a share's steps in turn.
// Each fetches, unpacks and multiplies its own, and meets the others only to merge at the end.
#include "cuda/attention/partials.cuh"
#include "cuda/attention/queries.cuh"
#include "cuda/attention/stream_engines.cuh"

namespace jaxggml::cuda {
namespace {

struct alignas(16) RowState {
  float factor;
  Extent extent;
  LogitRule rule;
};
static_assert(sizeof(RowState) == kRowStateBytes);

template <class Engine>
class Streamer {
 public:
  JAXGGML_FN Streamer(const StreamPass& pass, const Share& share)
      : pass_(pass),
        share_(share),
        warp_(ptx::uniform(threadIdx.x / 32)),
        warps_(blockDim.x / 32),
        head_(pass.round.first_head + pass.round.heads.split(blockIdx.x).low),
        first_row_(pass.round.heads.split(blockIdx.x).high * kRows),
        rows_(min(pass.rows - first_row_, kRows)),
        keys_(pass.k, pass.area.k, pass.area, area_of(warp_), head_),
        values_(pass.v, pass.area.v, pass.area, area_of(warp_), head_) {}

  JAXGGML_FN void run() {
    const Steps steps = share_.for_rows(pass_, first_row_, first_row_ + rows_ - 1);
    const auto fetch = [&](const Reader& reader, uint32_t step) {
      __syncwarp();
      if (step < steps.end) reader.fetch(cell_of(step));
      ptx::commit_copies();
    };
    const auto wait = [] {
      ptx::wait_for_copies<1>();
      __syncwarp();
    };

    // Requested first, since behind the cache's bytes they would wait for microseconds.
    const QueryValues first_query(pass_, query_of(warp_));
    uint32_t step = steps.first + warp_;
    fetch(keys_, step);
    fetch(values_, step);
    if (warp_ < kRows) stage(first_query, warp_);
#pragma unroll 1
    for (uint32_t row = warp_ + warps_; row < kRows; row += warps_) {
      stage(QueryValues(pass_, query_of(row)), row);
    }
    __syncthreads();

    Engine engine;
    Softmax softmax[kOwnRows];
    // Rows are in the order of their tokens, so all see what the first and the last both see.
    const Extent common{state_of(kRows - 1).extent.first,
                        min(state_of(0).extent.end, state_of(kRows - 1).extent.end)};
#pragma unroll 1
    for (; step < steps.end; step += warps_) {
      Scores scores = {};
      wait();
      score(scores, step);
      fetch(keys_, step + warps_);
      const uint32_t hidden = to_logits(scores, step * kStep, common);
      to_weights(scores, softmax, engine);
      wait();
      weigh(scores, step, hidden, softmax, engine);
      fetch(values_, step + warps_);
    }
    ptx::wait_for_copies<0>();
    leave_partials(softmax, engine);
    __syncthreads();
    merge_warps();
  }

 private:
  static constexpr uint32_t kRows = Engine::kRows, kStep = Engine::kStep;
  static constexpr int kOwnRows = Engine::kOwnRows, kOwnPositions = Engine::kOwnPositions;
  static constexpr uint32_t kQueries = kRows * kRowStateBytes;
  static constexpr uint32_t kPartialBytes = partial_floats(Engine::kColumns) * sizeof(float);
  using Reader = Engine::Reader;
  using Scores = Engine::Scores;
  using Out = Engine::Out;
  using QueryValues = QueryRow<32, kMostKeyColumns>;

  JAXGGML_FN static RowState& state_of(uint32_t row) {
    return shared_at<RowState>(row * kRowStateBytes);
  }

  JAXGGML_FN uint32_t area_of(uint32_t warp) const { return pass_.areas + warp * pass_.area.bytes; }

  JAXGGML_FN uint32_t cell_of(uint32_t step) const {
    return share_.sequence * pass_.capacity + step * kStep;
  }

  // The last row stands in for those that the tile lacks.
  JAXGGML_FN Query query_of(uint32_t row) const {
    return pass_.query_at(share_.sequence, head_, first_row_ + min(row, rows_ - 1));
  }

  JAXGGML_FN void stage(const QueryValues& values, uint32_t row) const {
    const float factor = values.template store<Out>(
        pass_.scale, pass_.area.k.type, round_up(pass_.key_columns, 16u),
        [&](uint32_t chunk) { return kQueries + row * pass_.query_pitch + chunk * 8 * sizeof(Out); });
    const Query query = query_of(row);
    if (threadIdx.x % 32 == 0) {
      state_of(row) = {factor, pass_.seen_by(query.sequence, query.token, query.token), {pass_, query}};
    }
  }

  JAXGGML_FN void score(Scores& scores, uint32_t step) const {
#pragma unroll 1
    for (uint32_t first = 0; first < keys_.columns(); first += Reader::kColumns) {
      const Tile queries{kQueries + first * uint32_t{sizeof(Out)}, pass_.query_pitch};
      Engine::score(scores, keys_.tile(cell_of(step), first), queries, keys_.columns_from(first),
                    keys_.is_half());
    }
  }

  // Gives a bit for each logit that is hidden.
  JAXGGML_FN uint32_t to_logits(Scores& x, int32_t start, Extent common) const {
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const float factor = state_of(Engine::row_of(r)).factor;
#pragma unroll
      for (float& logit : x[r]) logit *= factor;
    }
    if (!pass_.adjusts_logits() && start >= common.first && start + int32_t{kStep} <= common.end) {
      return 0;
    }
    uint32_t hidden = 0;
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
      const RowState state = state_of(Engine::row_of(r));
      const auto position = [&](int i) { return start + Engine::position_of(i); };
      state.rule.apply(pass_, x[r], position);
#pragma unroll
      for (int i = 0; i < kOwnPositions; ++i) {
        if (!state.extent.has(position(i))) x[r][i] = -INFINITY;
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
        const float peak = across_row(peaks[r], [](float a, float b) { return fmaxf(a, b); });
        const float kept = fast_exp(softmax[r].peak - Softmax::base(peak));
        softmax[r] = {peak, softmax[r].sum * kept};
#pragma unroll
        for (float& sum : engine.sums[r]) sum *= kept;
      }
    }
#pragma unroll
    for (int r = 0; r < kOwnRows; ++r) {
#pragma unroll
      for (float& logit : x[r]) softmax[r].sum += logit = fast_exp(logit - Softmax::base(softmax[r].peak));
    }
  }

  JAXGGML_FN static float across_row(float own, auto join) {
#pragma unroll
    for (int distance = 4; distance < 32; distance *= 2) {
      own = join(own, __shfl_xor_sync(~0u, own, distance));
    }
    return own;
  }

  JAXGGML_FN void weigh(const Scores& weights, uint32_t step, uint32_t hidden,
                        Softmax (&softmax)[kOwnRows], Engine& engine) const {
    const bool hides = __any_sync(~0u, hidden);
    uint32_t spoilt = 0;
#pragma unroll
    for (int first = 0; first < Engine::kColumns; first += Reader::kColumns) {
      if (first > 0 && first >= values_.columns()) break;
      const Tile tile = values_.tile(cell_of(step), first);
      if (hides) spoilt |= values_.scrub_tile(tile, first);
      engine.weigh(weights, tile, first, values_.is_half());
    }
    if (!spoilt) return;
    // A row that sees what was scrubbed must still show it.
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
      const float sum = across_row(softmax[r].sum, [](float a, float b) { return a + b; });
      if (threadIdx.x % 32 < 4) *reinterpret_cast<float2*>(partial) = {softmax[r].peak, sum};
#pragma unroll
      for (int i = 0; i < Engine::kOwnColumns; ++i) {
        partial[kPartialHeadFloats + Engine::column_of(i)] = engine.sums[r][i];
      }
    }
  }

  JAXGGML_FN void merge_warps() const {
    constexpr uint32_t kRowTasks = Engine::kColumns / kMergeColumns;
#pragma unroll 1
    for (uint32_t task = warp_; task < rows_ * kRowTasks; task += warps_) {
      const uint32_t row = task / kRowTasks, column = task % kRowTasks * kMergeColumns;
      if (column >= pass_.value_columns) continue;
      const Merge merge(warps_, column, [&](uint32_t warp) { return partial_of(warp, row); });
      if (share_.whole) {
        merge.store_result(pass_, query_of(row));
      } else {
        merge.store_partial(partial_at(pass_, blockIdx.z, share_.slot, head_, first_row_ + row));
      }
    }
  }

  const StreamPass& pass_;
  const Share share_;
  const uint32_t warp_, warps_, head_, first_row_, rows_;
  const Reader keys_, values_;
};

template <class Engine>
__global__ void __launch_bounds__(32 * Engine::kWarps, 1)
    stream_cache(const __grid_constant__ StreamPass pass) {
  ptx::let_next_kernel_start();
  Pool(pass, blockIdx.z).for_each_share(blockIdx.y, [&](const Share& share) JAXGGML_INLINE {
    Streamer<Engine>(pass, share).run();
    __syncthreads();
  });
}

template <class Engine>
StreamKernel kernel_of() {
  return {reinterpret_cast<const void*>(stream_cache<Engine>), Engine::kRows, Engine::kColumns,
          Engine::kStep, Engine::kWarps, sizeof(typename Engine::Out)};
}

template <int kColumns>
StreamKernel tensor_kernel(uint32_t rows) {
  return rows <= 8 ? kernel_of<TensorEngine<8, kColumns>>() : kernel_of<TensorEngine<16, kColumns>>();
}

}  // namespace

StreamKernel stream_kernel(uint32_t rows, uint32_t value_columns, bool exact) {
  if (exact) {
    return value_columns <= 128 ? kernel_of<ExactEngine<128>>() : kernel_of<ExactEngine<512>>();
  }
  if (value_columns <= 64) return tensor_kernel<64>(rows);
  if (value_columns <= 128) return tensor_kernel<128>(rows);
  if (value_columns <= 256) return tensor_kernel<256>(rows);
  return kernel_of<TensorEngine<8, kMostValueColumns>>();
}

}  // namespace jaxggml::cuda
