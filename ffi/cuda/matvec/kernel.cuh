// The matvec kernel. A thread block multiplies one batch by one slice, and its warps take turns at
// the tiles. Memory is the limit, so it requests its first weights at once, and prepares the
// activations while those are in flight.
//
// Only the loop over a matrix's tiles depends on the format. So one kernel serves any mix, and the
// products of a layer find the rest of its code in the instruction cache.
//
// A launch takes a microsecond longer if ptxas spills, or gives up its uniform registers, which a
// call of a function makes it do. After a change, see that the SASS reads blockIdx with S2UR.
#pragma once

#include "cuda/codebook.cuh"
#include "cuda/matvec/epilogue.cuh"
#include "cuda/matvec/float_dot.cuh"
#include "cuda/matvec/rounded_dot.cuh"
#include "cuda/matvec/tile_slot.cuh"
#include "cuda/ranking.cuh"
#include "cuda/registers.cuh"

namespace jaxggml::cuda {

template <int kTokens, bool kExact, bool kBulk>
class MatvecWarp {
  using Slot = TileSlot<kBulk>;

 public:
  // `block` counts within the pass.
  JAXGGML_FN MatvecWarp(const MatvecPass& pass, uint32_t block, uint8_t* shared)
      : pass_(pass),
        shared_(shared),
        warp_(ptx::uniform(threadIdx.x / 32)),
        batch_(batch_of(pass.batches.divmod(block).remainder)),
        slice_(pass, pass.batches.divmod(block).quotient),
        slot_(pass, warp_, shared),
        tile_(warp_) {}

  JAXGGML_FN void run(uint32_t block, const Routing& routing) {
    if (pass_.codebooks) copy_codebooks();
    if (!start(block, routing)) return store_zeros();
#pragma unroll 1
    for (uint32_t i = 0; i == 0 || i < pass_.matrices; ++i) {
      visit_format(pass_.weights[i].type, [&]<class F>(F) JAXGGML_INLINE {
        if constexpr (Blocked<F>) {
          multiply<std::conditional_t<kExact, ExactDot<F>, RoundedDot<F, kTokens>>>(i);
        } else if constexpr (!kExact) {
          multiply<FloatFormatDot<F>>(i);
        }
      });
    }
    finish();
  }

 private:
  // Requests the first tile, and stages the activations. False if the batch has no matrix.
  //
  // Every instruction before the first copy is time in which memory stands idle. But loads that are
  // issued after the weights' wait behind them, so only some warps fetch before the activations.
  JAXGGML_FN bool start(uint32_t block, const Routing& routing) {
    const typename Slot::Tile first_tile = slot_.locate(tile_, slice_);
    Stager<kTokens, kMostMatvecTokens / kTokens> stager(pass_, batch_, warp_, blockDim.x / 32,
                                                        pass_.vector_columns);
    const Product& product = pass_.product;
    const bool routes = kTokens == 1 && !kExact && pass_.ranking_offset;
    uint32_t matrix;
    if (routes) [[unlikely]] {
      matrix = route(routing);
    } else {
      if (pass_.start == Start::kEarly) ptx::wait_for_previous_kernel();
      // Nothing waits for this load until the first tile is fetched.
      matrix =
          product.ids ? product.ids[batch_.first] : product.set_size.divmod(batch_.first).quotient;
    }
    const auto fetch_first_tile = [&]() JAXGGML_INLINE {
      matrix_ = ptx::uniform(matrix);
      slot_.choose(matrix_, slice_);
      if (has_matrix() && has_tile()) slot_.fetch(first_tile);
    };
    stager.request_gains();
    const bool is_ahead = warp_ < pass_.warps_ahead;
    if (is_ahead) fetch_first_tile();
    ptx::let_next_kernel_start();

    ptx::wait_for_previous_kernel();
    stager.request_activations();
    if (pass_.staged) copy_activations();
    const Residual::Bits residual =
        has_results() ? result_of(result_number()).residual() : Residual::Bits{};
    if (!is_ahead) fetch_first_tile();
    if (!has_matrix()) return false;
    look_ahead(block);
    if (pass_.has_terms) [[unlikely]]
      result_of(result_number()).prefetch_terms(matrix_);
    if (threadIdx.x < kTokens) head().norm_factors[threadIdx.x] = 1;
    stager.finish(staged());
    head().residuals[threadIdx.x] = residual;
    ptx::wait_for_copies<0>();
    __syncthreads();
    return true;
  }

  // Ranking the experts in every thread block is quicker than waiting for a kernel that does. One
  // also stores the routing, before it lets the next kernels start, which read that at once.
  JAXGGML_FN uint32_t route(const Routing& routing) const {
    const auto [token, place] = pass_.product.set_size.divmod(batch_.first);
    const Ranking ranking(routing, token, shared_ + pass_.ranking_offset);
    ptx::wait_for_previous_kernel();
    const uint32_t id = ranking.rank(place);
    if (place == 0 && slice_.is_last) [[unlikely]] {
      if (warp_ == 0) ranking.store(), __threadfence();
      __syncthreads();
    }
    return id;
  }

  JAXGGML_FN uint32_t results() const { return 2 * slice_.pairs * kTokens; }

  // The last warps have the fewest tiles, so they take the norm and the first results.
  JAXGGML_FN uint32_t result_number() const { return blockDim.x - 1 - threadIdx.x; }
  JAXGGML_FN bool has_results() const { return blockDim.x - 32 * (warp_ + 1) < results(); }

  JAXGGML_FN void finish() const {
    if (pass_.has_norm) find_norm_factors();
    RowResult<kTokens> result = result_of(result_number());
    Residual::Bits residual = head().residuals[threadIdx.x];
    __syncthreads();
#pragma unroll 1
    for (uint32_t next = result_number() + blockDim.x;; next += blockDim.x) {
      result.store(matrix_, residual, shared_);
      if (next >= results()) [[likely]]
        break;
      result = result_of(next), residual = result.residual();
    }
  }

  JAXGGML_FN Batch batch_of(uint32_t number) const {
    if (kTokens == 1) return {number, 1};
    const auto [set, in_set] = pass_.set_batches.divmod(number);
    const uint32_t set_size = pass_.product.set_size.count, first = in_set * pass_.tokens;
    return {set * set_size + first, min(set_size - first, pass_.tokens)};
  }

  JAXGGML_FN bool has_matrix() const { return matrix_ < uint32_t(pass_.product.up.count); }
  JAXGGML_FN bool has_tile() const { return tile_ < pass_.matrices * slice_.tiles; }
  JAXGGML_FN MatvecHead& head() const { return *reinterpret_cast<MatvecHead*>(shared_); }
  JAXGGML_FN uint8_t* staged() const { return shared_ + sizeof(MatvecHead); }

  JAXGGML_FN RowResult<kTokens> result_of(uint32_t number) const {
    return {pass_, slice_, batch_, number};
  }

  JAXGGML_FN void copy_codebooks() const {
#pragma unroll 1
    for (uint32_t i = 0; i < pass_.codebooks; ++i) {
      const MatvecWeights& weights = pass_.weights[i];
      start_copying_codebook(weights.type, weights.codebook, shared_);
    }
  }

  JAXGGML_FN void copy_activations() const {
    const uint8_t* from = pass_.staged + batch_.first * pass_.token_bytes;
#pragma unroll 2
    for (uint32_t at = 16 * threadIdx.x; at < batch_.count * pass_.token_bytes;
         at += 16 * blockDim.x) {
      ptx::copy_16(ptx::shared_address(staged()) + at, from + at);
    }
    ptx::commit_copies();
  }

  JAXGGML_FN void look_ahead(uint32_t block) const {
    const Lookahead& next = pass_.lookahead;
    if (next.bytes && ptx::elect_one())
      ptx::bulk_prefetch(next.data + uint64_t{block * (blockDim.x / 32) + warp_} * next.pitch,
                         next.bytes);
  }

  // For an id that is out of range.
  JAXGGML_FN void store_zeros() const {
    ptx::wait_for_copies<0>();  // Those of a codebook must not outlive the thread.
#pragma unroll 1
    for (uint32_t number = threadIdx.x; number < results(); number += blockDim.x)
      result_of(number).store_zero();
  }

  // Takes the warp's tiles of one matrix.
  template <class Dot>
  JAXGGML_FN void multiply(uint32_t which) {
    using F = typename Dot::Format;
    constexpr uint32_t kValues = Blocked<F> ? kSpanValues : kFloatSpanBytes / F::kBytes;
    const MatvecWeights& weights = pass_.weights[which];
    const uint32_t first_tile = which * slice_.tiles;
#pragma unroll 1
    while (tile_ < first_tile + slice_.tiles) {
      const uint32_t place = Slot::span_of(tile_ - first_tile);
      const float tile_scale = F::kBytes == 1 ? tile_scale_of(weights, place) : 1;
      const SpanPlace own = slot_.wait();
      // A lane that has no span multiplies whatever lies there, and drops the sums.
      const bool exists = own.index != SpanPlace::kNone;
      const uint32_t index = exists ? own.index : 0;
      const LaneSpan span{shared_ + own.offset,
                          weights.row_bytes,
                          index,
                          pass_.columns - index * kValues,
                          grid_in(shared_, weights.codebook),
                          tile_scale};
      float sums[kTokens] = {};
      Dot::multiply(
          span, {staged(), pass_.token_bytes},
          [&]() JAXGGML_INLINE {
            tile_ += blockDim.x / 32;
            if (has_tile()) slot_.fetch(slot_.locate(tile_, slice_));
          },
          sums);
#pragma unroll
      for (float& sum : sums) sum = exists ? sum : 0;
      keep(sums, weights, place);
    }
  }

  JAXGGML_FN float tile_scale_of(const MatvecWeights& weights, uint32_t place) const {
    const auto [row, span] = pass_.row_spans.divmod(place);
    const Scale& scale = (weights.is_gate ? pass_.product.gate : pass_.product.up).scale;
    const float* tiles = scale.tiles_of_row(matrix_, slice_.row_of(pass_, row, threadIdx.x % 2));
    return tiles && row < slice_.pairs && span < pass_.spans
               ? tiles[(pass_.first_column >> kScaleTileLog2) + span]
               : 1;
  }

  // Leaves the sums of a tile's spans in shared memory.
  JAXGGML_FN void keep(float (&sums)[kTokens], const MatvecWeights& weights, uint32_t place) const {
    const uint32_t fold = 1 << pass_.fold_log2, half_spans = slice_.pairs * pass_.row_spans.count;
#pragma unroll 1
    for (uint32_t distance = 2; distance <= fold; distance *= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(~0u, sum, distance);
    }
    if (place & (fold - 1) || place >= half_spans) return;
    auto* kept =
        reinterpret_cast<Values<float, kTokens>*>(shared_ + pass_.sums_offsets[weights.is_gate]);
    kept[(threadIdx.x % 2 * half_spans + place) >> pass_.fold_log2] =
        bits_as<Values<float, kTokens>>(std::to_array(sums));
  }

  JAXGGML_FN void find_norm_factors() const {
    const uint32_t lane = threadIdx.x % 32, warps = blockDim.x / 32;
    const uint32_t vectors = round_up<uint32_t>(pass_.columns, kStagedColumns) / 32;
#pragma unroll 1
    for (uint32_t token = warps - 1 - warp_; token < batch_.count; token += warps) {
      const auto* squares = reinterpret_cast<const float4*>(staged() + token * pass_.token_bytes +
                                                            pass_.squares_offset);
      float own = 0;
#pragma unroll
      for (uint32_t i = 0; i < kOnePassColumns / 32; i += 32) {
        const float4 four = squares[min(i + lane, vectors - 1)];
        own += i + lane < vectors ? four.x + four.y + (four.z + four.w) : 0;
      }
      const float factor = pass_.product.norm.factor(sum_of_lanes(own), pass_.columns);
      if (lane == 0) head().norm_factors[token] = factor;
    }
  }

  const MatvecPass& pass_;
  uint8_t* const shared_;
  const uint32_t warp_;
  const Batch batch_;
  const Slice slice_;
  Slot slot_;
  uint32_t tile_;  // The one in the slot.
  uint32_t matrix_;
};

template <int kTokens, bool kExact, bool kBulk>
__global__ void __maxnreg__(matvec_registers(kExact ? kMostMatvecTokens : kTokens))
    matvec_passes(const __grid_constant__ MatvecPasses joint) {
  extern __shared__ __align__(128) uint8_t matvec_shared[];
  const uint32_t index = part_of(joint.first_blocks, blockIdx.x),
                 block = blockIdx.x - joint.first_blocks[index];
  if constexpr (!kBulk || ptx::kHasBulkCopy)
    MatvecWarp<kTokens, kExact, kBulk>(joint.passes[index], block, matvec_shared)
        .run(block, joint.routing);
}

}  // namespace jaxggml::cuda
