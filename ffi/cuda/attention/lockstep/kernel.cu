// The lockstep attention kernel, for one token of a few sequences over a cache of 16-bit floats.
//
// Such small work takes as long as its longest chain of dependent instructions. So the kernel does
// what it can before it waits for the previous one, and takes over the work of the kernels around
// it: a rope_store before, and the merge after.
#include "cuda/attention/lockstep/new_head.cuh"
#include "cuda/attention/lockstep/softmax.cuh"
#include "cuda/attention/queries.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kStep = kLockstepStep, kRows = kLockstepRows;
// The first warps take two queries each. With kAppends, one more takes the key and one the value.
constexpr uint32_t kQueryWarps = kRows * kHeadLanes / 32;

// A thread block's queries.
struct RowTile {
  JAXGGML_FN explicit RowTile(const AttentionPass& pass)
      : head(pass.round.heads.divmod(blockIdx.x).remainder),
        first_row(pass.round.heads.divmod(blockIdx.x).quotient * kRows),
        rows(min(pass.rows - first_row, kRows)),
        first_query_head(head * pass.rows + first_row) {}

  // Rows past the tile's end repeat its last row.
  JAXGGML_FN Query query_of(uint32_t sequence, uint32_t row) const {
    return {sequence, 0, first_query_head + min(row, rows - 1), 0};
  }

  const uint32_t head, first_row, rows, first_query_head;
};

template <class Shape, bool kAppends>
class Lockstep : RowTile {
 public:
  JAXGGML_FN Lockstep(const LockstepPass& pass, const Split& split)
      : RowTile(pass),
        pass_(pass),
        split_(split),
        steps_(split.for_rows(pass, 0, 0)),
        seen_(split.window.seen_by(0, 0)),
        warp_(of_warp(threadIdx.x / 32)),
        tiles_(pass, head) {}

  JAXGGML_FN void run() {
    StepPlace place = place_of(steps_.first);
    kAppends ? start_appending(place) : start(place);

    SharedSoftmax<Shape> softmax;
#pragma unroll 1
    for (uint32_t next = steps_.first + Shape::kTurnSteps;; next += Shape::kTurnSteps) {
      const bool is_last = next >= steps_.end;
      ptx::wait_for_copies<1>();
      __syncthreads();
      softmax.score(place.seen);
      if (!is_last) place = place_of(next);
      // Latent keys are still needed, as the values.
      is_last || Shape::kLatent ? ptx::commit_copies() : tiles_.fetch_keys(place);
      softmax.share_weights();
      ptx::wait_for_copies<1>();
      __syncthreads();
      softmax.weigh();
      if (is_last) break;
      __syncthreads();
      if (Shape::kLatent) tiles_.fetch_keys(place);
      tiles_.fetch_values(place);
    }
    if (softmax.own_row() < rows) store(softmax);
  }

 private:
  using Queries = QueryRow<kHeadLanes, Shape::kColumns>;

  JAXGGML_FN uint32_t staged_row() const { return threadIdx.x / kHeadLanes; }
  JAXGGML_FN bool stages_queries() const { return warp_ * (32 / kHeadLanes) < rows; }

  // This warp's step, in the turn from `first` on.
  JAXGGML_FN StepPlace place_of(uint32_t first) const {
    const uint32_t step = first + warp_, lane = threadIdx.x % 32;
    if (warp_ >= Shape::kTurnSteps || step >= steps_.end) return {};
    const int32_t cell = of_warp(pass_.pages.cell_of(split_.sequence, step * kStep));
    const bool exists = lane < kStep && cell != Pages::kNoCell;
    return {cell, __ballot_sync(~0u, exists && seen_.has(step * kStep + lane))};
  }

  // A sequence may read a page that another writes, and thread blocks cannot wait for each other.
  // So a warp that will read such a cell first writes the same bytes itself. `new_cell` is that of
  // the token with the lane's number.
  JAXGGML_FN void store_shared_tokens(int32_t new_cell, uint32_t own_step) const {
    uint32_t tokens = 0;
#pragma unroll 1
    for (uint32_t first = steps_.first + warp_; first < steps_.end; first += 32 * kLockstepWarps) {
      const uint32_t step = first + threadIdx.x % 32 * kLockstepWarps;
      const int32_t cell =
          step < steps_.end ? pass_.pages.cell_of(split_.sequence, step * kStep) : Pages::kNoCell;
#pragma unroll 1
      for (uint32_t token = 0; token < pass_.sequences; ++token) {
        const int32_t written = __shfl_sync(~0u, new_cell, token);
        const bool is_own = token == split_.sequence && step == own_step;
        tokens |= (written >= 0 && written / kStep * kStep == cell && !is_own) << token;
      }
    }
    if ((tokens = __reduce_or_sync(~0u, tokens))) [[unlikely]]
      store_tokens<Shape>(pass_.store, tokens, head);
  }

  JAXGGML_FN void wait() const {
    ptx::wait_for_previous_kernel();
    // Any sooner, and the next kernel's weights would get ahead of the queries.
    ptx::let_next_kernel_start();
  }

  JAXGGML_FN void start(StepPlace place) const {
    tiles_.prefetch(place);
    wait();
    Queries queries;
    if (stages_queries()) queries.load(pass_, query_of(split_.sequence, staged_row()));
    tiles_.fetch_keys(place), tiles_.fetch_values(place);
    if (stages_queries()) stage(queries);
  }

  // No earlier kernel writes the caches, so all but the new rows can be fetched at once.
  JAXGGML_FN void start_appending(StepPlace place) const {
    const RopeStore& store = pass_.store;
    const uint32_t position = of_warp(store.offsets[split_.sequence]);
    const uint32_t row = position - steps_.first * kStep;
    const int32_t new_cell = store.cell_of(min(threadIdx.x % 32, pass_.sequences - 1), pass_.pages);
    if (pass_.pages.table) store_shared_tokens(new_cell, position / kStep);
    // In the first turn, the new row goes straight to its tile. Later turns find it in the cache.
    const int32_t cell = of_warp(threadIdx.x % 32 == split_.sequence ? new_cell : 0);
    const bool is_fresh = cell != Pages::kNoCell && seen_.has(position) &&
                          row < min(steps_.end - steps_.first, Shape::kTurnSteps) * kStep;
    place.fresh = (is_fresh && row / kStep == warp_) << row % kStep;
    tiles_.fetch_keys(place), tiles_.fetch_values(place);

    const bool is_query = warp_ < kQueryWarps, is_key = warp_ == kQueryWarps;
    if (is_query ? !stages_queries() : warp_ > kQueryWarps + 1) return wait();
    const NewHead<Shape> own(store.heads[is_query ? 0 : warp_ + 1 - kQueryWarps], split_.sequence,
                             is_query ? query_of(0, staged_row()).head : head);
    uint32_t tile_row =
        shared_start() + (is_key ? Shape::kKeys : Shape::kValues) + row * Shape::kPitch;
    void* to = is_query ? store.queries_out.from(own.row()).data : own.cache_row(cell, head);
    pin(tile_row), pin(to);
    wait();

    typename NewHead<Shape>::Chunks chunks;
    own.compute(chunks);
    if (is_query) {
      Queries queries;
      queries.take(chunks, {to, store.queries_out.type}, pass_.key_columns);
      return stage(queries);
    }
    if (cell == Pages::kNoCell || threadIdx.x % 32 >= kHeadLanes) return;
    own.narrow(chunks, [&](uint32_t column, uint4 bytes) {
      if (is_fresh) shared_at<uint4>(tile_row + 2 * column) = bytes;
      static_cast<uint4*>(to)[column / 8] = bytes;
    });
  }

  // The rows that no warp stages give garbage, which is not stored.
  JAXGGML_FN void stage(const Queries& queries) const {
    const uint32_t to = shared_start() + Shape::kQueries + staged_row() * Shape::kPitch;
    const float factor = queries.template store<__nv_bfloat16>(
        pass_.scale, Shape::kFactors, Shape::kColumns,
        [&](uint32_t chunk, uint4 bytes) { shared_at<uint4>(to + 16 * chunk) = bytes; });
    if (threadIdx.x % kHeadLanes == 0)
      shared_at<typename Shape::Shared>(shared_start()).factors[staged_row()] = factor;
  }

  JAXGGML_FN void store(const SharedSoftmax<Shape>& softmax) const {
    const bool is_first = threadIdx.x < 32 && threadIdx.x % 4 == 0;
    if (split_.whole) [[likely]] {
      const Query query = query_of(split_.sequence, softmax.own_row());
      const float factor = softmax.state().finish(pass_, query, /*store_logsumexp=*/is_first);
      return softmax.store(pass_.out.from(pass_.row_of(query) * pass_.value_columns),
                           pass_.value_columns, factor);
    }
    float* partial =
        partial_at(pass_, blockIdx.z, split_.slot, head, first_row + softmax.own_row());
    if (is_first) *reinterpret_cast<Softmax*>(partial) = softmax.state();
    softmax.store({partial + kPartialHeadFloats}, pass_.value_columns, 1);
  }

  const LockstepPass& pass_;
  const Split split_;
  const Steps steps_;
  const Extent seen_;
  const uint32_t warp_;
  const LockstepTiles<Shape> tiles_;
};

// The cluster's first thread blocks have left partials, and the others have ended.
JAXGGML_FN void merge_in_cluster(const AttentionPass& pass) {
  using WarpMerge = Merge<128 / kMergeColumns>;
  const RowTile tile(pass);
  const auto [first, end] = steps_of(pass, pass.window_of(blockIdx.z));
  const uint32_t parts = ceil_div(end - first, quota_of(pass, end - first));
  const uint32_t row_tasks = ceil_div(pass.value_columns, kMergeColumns);
  ptx::sync_cluster_with_memory();
#pragma unroll 1
  for (uint32_t task = threadIdx.x / 32 * parts + blockIdx.y; task < tile.rows * row_tasks;
       task += parts * kLockstepWarps) {
    const uint32_t row = task / row_tasks;
    const auto part = [&](uint32_t i) {
      return partial_at(pass, blockIdx.z, slot_of(i, i == 0), tile.head, tile.first_row + row);
    };
    WarpMerge(parts, task % row_tasks * kMergeColumns, part)
        .store_result(pass, tile.query_of(blockIdx.z, row));
  }
}

// With narrow heads it has few enough registers to start beside a matvec.
template <class Shape, bool kAppends>
__global__ void __launch_bounds__(32 * kLockstepWarps, Shape::kColumns <= 128 ? 4 : 2)
    lockstep_pass(const __grid_constant__ LockstepPass pass) {
  if (pass.start == Start::kEarly) ptx::wait_for_previous_kernel();
  const Split split = only_split(pass, blockIdx.z, blockIdx.y);
  if (split.steps.first == split.steps.end) return;
  Lockstep<Shape, kAppends>(pass, split).run();
  if (pass.clustered && !split.whole) merge_in_cluster(pass);
}

template <Factors kFactors, uint32_t kColumns>
LockstepKernel kernel_of(bool appends) {
  using Shape = LockstepShape<kFactors, kColumns>;
  constexpr bool kCanAppend = kColumns <= kMostAppendedColumns;
  return {reinterpret_cast<const void*>(appends ? lockstep_pass<Shape, kCanAppend>
                                                : lockstep_pass<Shape, false>),
          Shape::kTurnSteps, Shape::kBytes};
}

template <Factors kFactors>
LockstepKernel kernel_for(const Attention& a, bool appends) {
  const uint32_t columns = std::max(a.key_columns, a.value_columns);
  return a.latent         ? kernel_of<kFactors, kMostKeyColumns>(appends)
         : columns <= 64  ? kernel_of<kFactors, 64>(appends)
         : columns <= 128 ? kernel_of<kFactors, 128>(appends)
         : columns <= 256 ? kernel_of<kFactors, 256>(appends)
                          : kernel_of<kFactors, 512>(appends);
}

}  // namespace

LockstepKernel lockstep_kernel(const Attention& attention, Factors factors, bool appends) {
  return factors == Factors::kHalf ? kernel_for<Factors::kHalf>(attention, appends)
                                   : kernel_for<Factors::kBfloat>(attention, appends);
}

}  // namespace jaxggml::cuda
