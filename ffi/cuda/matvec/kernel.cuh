// The matvec kernel. A thread block works on one batch (a few tokens times one matrix), and each of
// its warps on some of the rows. Memory is the limit, so it requests its first weights at once, and
// prepares the activations while those are in flight.
//
// `Dot` supplies the arithmetic: RoundedDot, ExactDot or FloatFormatDot.
#pragma once

#include "cuda/grid.cuh"
#include "cuda/matvec/float_dot.cuh"
#include "cuda/matvec/pass.h"
#include "cuda/matvec/rounded_dot.cuh"
#include "cuda/matvec/span.cuh"
#include "cuda/matvec/stager.cuh"
#include "cuda/matvec/tile_stream.cuh"

namespace jaxggml::cuda {

// The jobs of one thread block. Only the first `count` exist.
template <int kTokens>
struct Batch {
  JAXGGML_FN Batch(const MatvecPass& pass, uint32_t number) : first(number), count(1) {
    if (kTokens == 1) return;
    const auto [set, in_set] = pass.set_batches.divmod(number);
    const uint32_t set_size = pass.product.set_size.count;
    first = set * set_size + in_set * kTokens;
    count = min(set_size - in_set * kTokens, kTokens);
  }

  uint32_t first, count;
};

// Everything that a row's results need beside their sums. It is read before the row's tiles arrive,
// so that no load waits at the end. Products of several passes have batches of one token.
template <int kTokens>
class RowEpilogue {
 public:
  JAXGGML_FN RowEpilogue(const MatvecPass& pass, Batch<kTokens> batch, int32_t matrix, int32_t row)
      : pass_(pass),
        count_(batch.count),
        index_(int64_t{batch.first} * pass.product.up.rows + row),
        up_(pass.product.up.terms(matrix, row)),
        earlier_(kTokens == 1 && pass.earlier_sums ? pass.earlier_sums[index_] : 0) {
    if (pass.product.gate.data) gate_ = pass.product.gate.terms(matrix, row);
#pragma unroll
    for (uint32_t token = 0; token < kTokens; ++token) {
      const int64_t index = index_of(min(token, batch.count - 1));
      residuals_[token] = pass.product.residual.at(index);
      // A finished gate is all bias, since its sum in this pass is zero.
      gate_biases_[token] = pass.gate_results ? pass.gate_results[index] : gate_.bias;
    }
  }

  JAXGGML_FN void store(const float (&gate_sums)[kTokens], const float (&up_sums)[kTokens]) const {
    if (kTokens == 1 && pass_.sums_out) {
      pass_.sums_out[index_] = __fadd_rn(earlier_, up_sums[0]);
      return;
    }
    const Product& product = pass_.product;
    float results[kTokens], gates[kTokens];
#pragma unroll
    for (int i = 0; i < kTokens; ++i) results[i] = up_(__fadd_rn(earlier_, up_sums[i]));
    const bool gated = product.gate.data || pass_.gate_results;
    if (gated || product.activation != Activation::kNone) {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        gates[i] = gated ? RowTerms{gate_.factor, gate_biases_[i]}(gate_sums[i]) : results[i];
        if (product.activation == Activation::kPlain) results[i] = 1;
      }
      product.glu.apply<kTokens>(gates, results);
    }
#pragma unroll
    for (uint32_t i = 0; i < kTokens; ++i) {
      if (i < count_)
        product.out.store(index_of(i), product.residual.add(residuals_[i], results[i]));
    }
  }

 private:
  JAXGGML_FN int64_t index_of(uint32_t token) const {
    return index_ + token * pass_.product.up.rows;
  }

  const MatvecPass& pass_;
  const uint32_t count_;
  int64_t index_;
  RowTerms up_, gate_;
  float earlier_;
  float gate_biases_[kTokens];
  Residual::Bits residuals_[kTokens];
};

JAXGGML_FN void store_zero_row(const MatvecPass& pass, uint32_t job, uint32_t slice) {
  ptx::wait_for_copies<0>();  // Those of a codebook must not outlive the thread.
  ptx::wait_for_previous_kernel();
  const int rows = pass.product.up.rows;
  for (int row = slice * blockDim.x + threadIdx.x; row < rows; row += pass.slices * blockDim.x) {
    pass.product.out.store(int64_t{job} * rows + row, 0);
  }
}

// By the whole thread block, as one group of copies.
JAXGGML_FN void start_copying(void* shared, const void* from, uint32_t bytes) {
#pragma unroll 2
  for (uint32_t at = 16 * threadIdx.x; at < bytes; at += 16 * blockDim.x) {
    ptx::copy_16(ptx::shared_address(shared) + at, static_cast<const char*>(from) + at);
  }
  ptx::commit_copies();
}

template <class Dot>
JAXGGML_FN void run_matvec(const MatvecPass& pass, uint32_t batch_number, uint32_t slice) {
  constexpr int kTokens = Dot::kTokens;
  extern __shared__ __align__(128) uint8_t shared[];
  auto* grid = reinterpret_cast<uint32_t*>(shared + kMatvecHeadBytes);
  auto* staged =
      reinterpret_cast<typename Dot::Staged*>(shared + kMatvecHeadBytes + Dot::kGridBytes);
  const Product& product = pass.product;
  const Batch<kTokens> batch(pass, batch_number);
  const uint32_t job = batch.first;

  const uint64_t first_input =
      uint64_t{product.input_of(job)} * uint32_t(product.up.columns) + pass.first_column;
  Stager<Dot> stager(product, first_input, batch.count, pass.columns,
                     reinterpret_cast<float*>(shared + kMatvecBarrierBytes));
  const bool is_rounded = kTokens > 1 && pass.rounded;
  const auto request_activations = [&] {
    if (!is_rounded) return stager.request_activations();
    const uint32_t token_bytes = pass.token_spans * sizeof *staged;
    start_copying(staged, static_cast<const char*>(pass.rounded) + job * token_bytes,
                  batch.count * token_bytes);
  };
  const uint32_t warp = ptx::uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  const uint32_t group_step = pass.slices * (blockDim.x / 32);
  uint32_t group = slice + pass.slices * warp;
  TileStream stream(pass, group, group_step, warp, shared);
  start_copying_grid<Dot>(grid);

  if (pass.start == Start::kEarly) ptx::wait_for_previous_kernel();
  const int32_t own_matrix = product.matrix_of(job);
  if (pass.start != Start::kReadAhead) request_activations();
  stager.request_gains();
  const int32_t matrix = ptx::uniform(own_matrix);
  if (matrix < 0) return store_zero_row(pass, job, slice);
  stream.choose(matrix);
  stream.fill(0, pass.stages_ahead);
  ptx::let_next_kernel_start();
  if (pass.start == Start::kReadAhead) {
    ptx::wait_for_previous_kernel();
    request_activations();
    stream.fill(pass.stages_ahead, pass.stages);
  }
  if (const Lookahead& next = pass.lookahead; next.bytes && ptx::elect_one()) {
    ptx::bulk_prefetch(next.data + uint64_t{group} * next.pitch, next.bytes);
  }
  if (!is_rounded) stager.finish(staged, pass.token_spans);
  if (Dot::kGridBytes > 0 || is_rounded) stream.wait_for_earlier_copies();
  __syncthreads();

  // Neighbouring lanes take the same span of different rows, and so share one read of activations.
  const uint32_t tile_rows = 1 << pass.tile_rows_log2, tile_row = lane & (tile_rows - 1);
  const uint32_t row_lane = lane >> pass.tile_rows_log2, row_lanes = 32 >> pass.tile_rows_log2;
  const uint32_t piece_columns = pass.piece_spans * Dot::kSpanValues,
                 last_row = product.up.rows - 1;

  // The sums of this lane's row in the next tiles. Past the last row, they are garbage.
  const auto sum_row = [&](const Stack& stack, float (&sums)[kTokens]) {
    const float* tiles =
        stack.scale.tiles_of_row(matrix, min(group * tile_rows + tile_row, last_row));
#pragma unroll 1
    for (uint32_t column = 0; column < pass.columns; column += piece_columns) {
      const LaneSpans spans{stream.wait(group) + tile_row * product.up.row_bytes,
                            min(piece_columns, pass.columns - column), row_lane, row_lanes};
      Dot::add(spans, staged + column / Dot::kSpanValues, pass.token_spans, grid,
               tiles ? tiles + ((pass.first_column + column) >> kScaleTileLog2) : nullptr, sums);
      stream.release();
    }
#pragma unroll
    for (uint32_t distance = 16; distance > 0; distance /= 2) {
#pragma unroll
      for (float& sum : sums) {
        const float other = __shfl_xor_sync(~0u, sum, distance);
        if (distance >= tile_rows) sum += other;
      }
    }
  };

  // Each lane keeps the sums of one row, so that the epilogue runs once for 32 of them.
  while (group < pass.row_groups) {
    const uint32_t kept_row = (group + row_lane * group_step) * tile_rows + tile_row;
    const RowEpilogue<kTokens> epilogue(pass, batch, matrix, min(kept_row, last_row));
    float gate_sums[kTokens] = {}, up_sums[kTokens] = {};
#pragma unroll 1
    for (uint32_t turn = 0; turn < row_lanes && group < pass.row_groups;
         ++turn, group += group_step) {
#pragma unroll 1
      for (uint32_t left = pass.matrices; left > 0; --left) {
        float sums[kTokens] = {};
        sum_row(left == 2 ? product.gate : product.up, sums);
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
          if (turn == row_lane) gate_sums[i] = up_sums[i], up_sums[i] = sums[i];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const float factor = stager.factor(i);
      gate_sums[i] *= factor, up_sums[i] *= factor;
    }
    if (kept_row <= last_row) epilogue.store(gate_sums, up_sums);
  }
}

template <class Dot>
__global__ void __maxnreg__(matvec_registers(Dot::kTokens))
    matvec_pass(const __grid_constant__ MatvecPass pass) {
  run_matvec<Dot>(pass, blockIdx.x, blockIdx.y);
}

// The arithmetic for a format at the default precision.
template <class F, int kTokens>
auto default_dot() {
  if constexpr (Blocked<F>) {
    return RoundedDot<F, kTokens>{};
  } else {
    return FloatFormatDot<F>{};
  }
}

template <class F, int kTokens = 1>
using DefaultDot = decltype(default_dot<F, kTokens>());

}  // namespace jaxggml::cuda
