// The derivative of rms_norm along d, or its transpose. With r = 1 / rms(x), the normalization has
// the symmetric Jacobian r (I - r² x xᵀ / K), so the two differ only in where the gains multiply.
#include "steps/rms_norm_slope.h"

#include "cuda/context.h"
#include "cuda/launch.h"
#include "cuda/ptx.cuh"
#include "cuda/row_chunks.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 256;

struct Arguments {
  InputFloats x, d;
  Norm norm;
  OutputFloats out;
  uint32_t rows, columns;
  FastDivisor row_threads;  // All of a thread block's, or a power of two up to 32.
  bool transposed;
};

struct Chunks {
  Values<float, 8> x, d, gains;
};

JAXGGML_FN float2 sums_of_row(float2 own, uint32_t threads) {
  own = {sum_of_neighbours(own.x, min(threads, 32u)), sum_of_neighbours(own.y, min(threads, 32u))};
  if (threads <= 32) return own;
  __shared__ float2 of_warps[kThreads / 32];
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = own;
  __syncthreads();
  float2 total{};
#pragma unroll
  for (const float2 part : of_warps) total.x += part.x, total.y += part.y;
  return total;
}

// A thread keeps its first eight columns, so only long rows are read twice.
__global__ void __launch_bounds__(kThreads) norm_slope(const __grid_constant__ Arguments a) {
  const uint32_t threads = a.row_threads.count;
  const auto [in_block, rank] = a.row_threads.divmod(threadIdx.x);
  const uint32_t index = blockIdx.x * a.row_threads.divmod(kThreads).quotient + in_block;
  const uint32_t row = min(index, a.rows - 1);
  const auto load = [&](uint32_t column) {
    Chunks own{load_chunk<8>(a.x, row, column, a.columns),
               load_chunk<8>(a.d, row, column, a.columns),
               load_chunk<8>(a.norm.gain, 0, column, a.columns)};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (a.transposed) own.d.values[i] *= own.gains[i], own.gains.values[i] = 1;
    }
    return own;
  };
  ptx::wait_for_previous_kernel();
  const Chunks first = load(8 * rank);
  const auto for_each_chunk = [&](auto visit) {
    visit(first, 8 * rank);
    for (uint32_t column = 8 * (rank + threads); column < a.columns; column += 8 * threads) {
      visit(load(column), column);
    }
  };

  float2 sums{};
  for_each_chunk([&](const Chunks& own, uint32_t) {
#pragma unroll
    for (int i = 0; i < 8; ++i) sums.x += own.x[i] * own.x[i], sums.y += own.x[i] * own.d[i];
  });
  sums = sums_of_row(sums, threads);
  if (index >= a.rows) return;
  const float factor = a.norm.factor(sums.x, a.columns);
  const float along_x = quotient(sums.y, a.columns) * factor * factor;
  for_each_chunk([&](const Chunks& own, uint32_t column) {
    Values<float, 8> slope;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      slope.values[i] = (own.d[i] - along_x * own.x[i]) * factor * own.gains[i];
    store_chunk(a.out, row, column, a.columns, slope);
  });
}

}  // namespace

void run(const RmsNormSlopeStep& step, const Context& context) {
  require_aligned({step.x.data, step.d.data, step.gain.data, step.y.data});
  const uint32_t rows = narrow(step.size.rows), columns = narrow(step.size.K);
  const uint32_t chunks = ceil_div(columns, 8u);
  const uint32_t threads = chunks > kThreads / 2 ? kThreads : std::min(std::bit_ceil(chunks), 32u);
  const Arguments a{step.x.input(),  step.d.input(), {step.gain.input(), step.epsilon},
                    step.y.output(), rows,           columns,
                    threads,         step.transposed};
  launch(reinterpret_cast<const void*>(norm_slope),
         {ceil_div(rows, kThreads / threads), kThreads, 0, context.queue.early()},
         context.queue.stream, a);
}

}  // namespace jaxggml::cuda
