// The finish kernel: turns partial sums into results. blockIdx.x picks the token, and a thread
// takes a few rows.
#include <algorithm>

#include "cuda/launch.h"
#include "cuda/matmul/pass.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {
namespace {

constexpr int kThreads = 128;  // Few enough to run beside the small-batch kernel.
constexpr int kRowsPerThread = 4;

__global__ void __launch_bounds__(kThreads)
    finish_sums(const __grid_constant__ Finishing finishing) {
  ptx::let_next_kernel_start();
  const Product& product = finishing.product;
  const uint32_t rows = product.up.rows;
  uint32_t job = blockIdx.x;
  int32_t matrix;
  if (product.ids) {
    matrix = product.matrix_of(job);
  } else {
    const Slot slot = finishing.tiles.slot(blockIdx.x);
    job = slot.job, matrix = slot.exists() ? int32_t(slot.tile.matrix) : -1;
  }
  ptx::wait_for_previous_kernel();
  if (matrix < 0) return;

  for (uint32_t first = blockIdx.y * kThreads * kRowsPerThread + threadIdx.x; first < rows;
       first += gridDim.y * kThreads * kRowsPerThread) {
    const auto row = [&](int i) { return min(first + i * kThreads, rows - 1); };
    const auto total = [&](const PartialSums& sums, const Stack& stack, float* totals) {
      const float* from = sums.data + uint64_t{blockIdx.x} * rows;
      RowTerms terms[kRowsPerThread];
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i) terms[i] = stack.terms(matrix, row(i));
#pragma unroll 4
      for (uint32_t split = 0; split < sums.splits; ++split, from += sums.split_floats) {
#pragma unroll
        for (int i = 0; i < kRowsPerThread; ++i) totals[i] += __ldcg(from + row(i));
      }
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i) totals[i] = terms[i](totals[i]);
    };

    const int64_t out = int64_t{job} * rows;
    Residual::Bits residuals[kRowsPerThread];
    float ups[kRowsPerThread] = {}, gates[kRowsPerThread] = {};
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) residuals[i] = product.residual.at(out + row(i));
    total(finishing.sums[0], product.up, ups);
    if (product.gate.data) {
      total(finishing.sums[1], product.gate, gates);
      product.glu.apply<kRowsPerThread>(gates, ups);
    }
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      if (first + i * kThreads >= rows) continue;
      product.out.store(out + row(i), product.residual.add(residuals[i], ups[i]));
    }
  }
}

}  // namespace

void finish(const Finishing& finishing, bool early, cudaStream_t stream) {
  const int parts = ceil_div(finishing.product.up.rows, kThreads * kRowsPerThread);
  const dim3 grid(finishing.tiles.slots, std::min(parts, 1024));
  const void* kernel = reinterpret_cast<const void*>(finish_sums);
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = grid, .threads = kThreads, .early = early}, stream, finishing);
}

}  // namespace jaxggml::cuda
