// Adds up the parts of dk and dv that several thread blocks have summed, in a fixed order.
#include "cuda/attention/backward/pass.h"
#include "cuda/launch.h"
#include "cuda/row_chunks.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 256;

constexpr uint32_t rows_of(const Attention& a) { return a.sequences * a.capacity * a.kv_heads; }
constexpr uint32_t lanes_of(const BackwardPass& pass) {
  return pass.keys.panels * kPanelColumns / 4;
}

__global__ void __launch_bounds__(kThreads) add(const __grid_constant__ BackwardPass pass) {
  const Attention& a = pass.attention;
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x;
  const uint32_t row = index / lanes_of(pass), column = index % lanes_of(pass) * 4;
  if (row >= rows_of(a)) return;
  const bool of_values = blockIdx.y;
  const InputFloats parts{(of_values ? pass.value_sums : pass.key_sums).data, FloatType::kF32};
  const uint32_t columns = of_values ? a.value_columns : a.key_columns;
  Values<float, 4> total{};
#pragma unroll 4
  for (uint32_t split = 0; split < pass.splits; ++split) {
    const auto part = load_chunk<4>(parts, row * pass.splits + split, column, columns);
#pragma unroll
    for (int i = 0; i < 4; ++i) total.values[i] += part[i];
  }
  store_chunk(of_values ? pass.dv : pass.dk, row, column, columns, total);
}

}  // namespace

void add_splits(const BackwardPass& pass, cudaStream_t stream) {
  const dim3 grid(ceil_div(rows_of(pass.attention) * lanes_of(pass), kThreads), 2);
  launch(reinterpret_cast<const void*>(add), {grid, kThreads}, stream, pass);
}

}  // namespace jaxggml::cuda
