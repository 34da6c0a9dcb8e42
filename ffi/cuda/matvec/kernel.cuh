// The matvec kernel. A thread block works on one job (one token times one matrix), and each of its
// warps on some of the rows. Memory is the limit, so it requests its first weights at once, and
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

// Everything that a row's result needs beside its sums. It is read before the row's tiles arrive,
// so that no load waits at the end.
class RowEpilogue {
 public:
  JAXGGML_FN RowEpilogue(const MatvecPass& pass, uint32_t job, int32_t matrix, int32_t row)
      : pass_(pass),
        index_(int64_t{job} * pass.product.up.rows + row),
        up_(pass.product.up.terms(matrix, row)),
        earlier_(pass.earlier_sums ? pass.earlier_sums[index_] : 0),
        residual_(pass.product.residual.at(index_)) {
    if (pass.product.gate.data) gate_ = pass.product.gate.terms(matrix, row);
    // A finished gate is all bias, since its sum in this pass is zero.
    if (pass.gate_results) gate_.bias = pass.gate_results[index_];
  }

  JAXGGML_FN void store(float gate_sum, float up_sum) const {
    if (pass_.sums_out) {
      pass_.sums_out[index_] = earlier_ + up_sum;
      return;
    }
    float result = up_(earlier_ + up_sum);
    const Activation activation = pass_.product.activation;
    const bool gated = pass_.product.gate.data || pass_.gate_results;
    if (gated || activation != Activation::kNone) {
      result = pass_.product.glu(gated ? gate_(gate_sum) : result,
                                 activation == Activation::kPlain ? 1 : result);
    }
    pass_.product.out.store(index_, pass_.product.residual.add(residual_, result));
  }

 private:
  const MatvecPass& pass_;
  int64_t index_;
  RowTerms up_, gate_;
  float earlier_;
  Residual::Bits residual_;
};

JAXGGML_FN void store_zero_row(const MatvecPass& pass, uint32_t job, uint32_t slice) {
  ptx::wait_for_previous_kernel();
  const int rows = pass.product.up.rows;
  for (int row = slice * blockDim.x + threadIdx.x; row < rows; row += pass.slices * blockDim.x) {
    pass.product.out.store(int64_t{job} * rows + row, 0);
  }
}

template <class Dot>
JAXGGML_FN void run_matvec(const MatvecPass& pass, uint32_t job, uint32_t slice) {
  extern __shared__ __align__(128) uint8_t shared[];
  auto* grid = reinterpret_cast<uint32_t*>(shared + kMatvecHeadBytes);
  auto* staged =
      reinterpret_cast<typename Dot::Staged*>(shared + kMatvecHeadBytes + Dot::kGridBytes);
  const Product& product = pass.product;

  const uint64_t first_input =
      uint64_t{product.input_of(job)} * uint32_t(product.up.columns) + pass.first_column;
  Stager<Dot> stager(product, first_input, pass.columns,
                     reinterpret_cast<float*>(shared + kMatvecBarrierBytes));
  if (pass.start == Start::kEarly) ptx::wait_for_previous_kernel();
  if (pass.start != Start::kReadAhead) stager.request_activations();
  stager.request_gains();
  const int32_t matrix = ptx::uniform(product.matrix_of(job));
  const uint32_t warp = ptx::uniform(threadIdx.x / 32), lane = threadIdx.x % 32;
  if (matrix < 0) return store_zero_row(pass, job, slice);
  start_copying_grid<Dot>(grid);

  const uint32_t group_step = pass.slices * (blockDim.x / 32);
  uint32_t group = slice + pass.slices * warp;
  TileStream stream(pass, matrix, group, group_step, warp, shared);
  stream.fill(0, pass.stages_ahead);
  ptx::let_next_kernel_start();
  if (pass.start == Start::kReadAhead) {
    ptx::wait_for_previous_kernel();
    stager.request_activations();
    stream.fill(pass.stages_ahead, pass.stages);
  }
  if (const Lookahead& next = pass.lookahead; next.bytes && ptx::elect_one()) {
    ptx::bulk_prefetch(next.data + uint64_t{group} * next.pitch, next.bytes);
  }
  stager.finish(staged);
  if (Dot::kGridBytes > 0) stream.wait_for_earlier_copies();
  __syncthreads();

  // Neighbouring lanes take the same span of different rows, and so share one read of activations.
  const uint32_t tile_rows = 1 << pass.tile_rows_log2, tile_row = lane & (tile_rows - 1);
  const uint32_t row_lane = lane >> pass.tile_rows_log2, row_lanes = 32 >> pass.tile_rows_log2;
  const uint32_t piece_columns = pass.piece_spans * Dot::kSpanValues,
                 last_row = product.up.rows - 1;

  // The sum of this lane's row in the next tiles. Past the last row, it is garbage.
  const auto sum_of_row = [&](const Stack& stack) {
    const float* tiles =
        stack.scale.tiles_of_row(matrix, min(group * tile_rows + tile_row, last_row));
    float sum = 0;
#pragma unroll 1
    for (uint32_t column = 0; column < pass.columns; column += piece_columns) {
      const LaneSpans spans{stream.wait(group) + tile_row * product.up.row_bytes,
                            min(piece_columns, pass.columns - column), row_lane, row_lanes};
      sum += Dot::sum(spans, staged + column / Dot::kSpanValues, grid,
                      tiles ? tiles + ((pass.first_column + column) >> kScaleTileLog2) : nullptr);
      stream.release();
    }
#pragma unroll
    for (uint32_t distance = 16; distance > 0; distance /= 2) {
      const float other = __shfl_xor_sync(~0u, sum, distance);
      if (distance >= tile_rows) sum += other;
    }
    return sum;
  };

  // Each lane keeps the sums of one row, so that the epilogue runs once for 32 of them.
  while (group < pass.row_groups) {
    const uint32_t kept_row = (group + row_lane * group_step) * tile_rows + tile_row;
    const RowEpilogue epilogue(pass, job, matrix, min(kept_row, last_row));
    float gate_sum = 0, up_sum = 0;
#pragma unroll 1
    for (uint32_t turn = 0; turn < row_lanes && group < pass.row_groups;
         ++turn, group += group_step) {
#pragma unroll 1
      for (uint32_t left = pass.matrices; left > 0; --left) {
        const float sum = sum_of_row(left == 2 ? product.gate : product.up);
        if (turn == row_lane) gate_sum = up_sum, up_sum = sum;
      }
    }
    const float factor = stager.factor();
    if (kept_row <= last_row) epilogue.store(factor * gate_sum, factor * up_sum);
  }
}

template <class Dot>
__global__ void __launch_bounds__(32 * kMatvecMaxWarps, 1)
    matvec_pass(const __grid_constant__ MatvecPass pass) {
  run_matvec<Dot>(pass, blockIdx.x, blockIdx.y);
}

// The arithmetic for a format at the default precision.
template <class F>
auto default_dot() {
  if constexpr (Blocked<F>) {
    return RoundedDot<F>{};
  } else {
    return FloatFormatDot<F>{};
  }
}

template <class F>
using DefaultDot = decltype(default_dot<F>());

template <class Dot>
MatvecKernel matvec_kernel() {
  return {reinterpret_cast<const void*>(matvec_pass<Dot>), Dot::kSpanValues, Dot::kSpanBytes,
          sizeof(typename Dot::Staged), Dot::kGridBytes};
}

}  // namespace jaxggml::cuda
