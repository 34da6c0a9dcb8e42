// Packs the factors of `low_rank`. Whatever their type, their size and the direction of the pass,
// the tiled kernel then has whole, coalesced loads.
#include "cuda/launch.h"
#include "cuda/low_rank/pass.h"
#include "cuda/ptx.cuh"
#include "cuda/row_chunks.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 256;

__global__ void __launch_bounds__(kThreads) pack_factor(const __grid_constant__ FactorPacking a) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const PackedFactor& factor = a.factors[blockIdx.y];
  const uint32_t index = blockIdx.x * kThreads + threadIdx.x, parts = 2 * slabs_of(a.rank);
  const uint32_t groups = ceil_div(factor.columns, kGroupColumns);
  const uint32_t quad = index % 32 / 4, in_quad = index % 4, part = index / 32 % parts;
  const uint32_t group = index / 32 / parts % groups, expert = index / 32 / parts / groups;
  if (expert >= a.experts) return;

  // In either order, a thread of the tiled kernel gets eight consecutive columns of a row.
  Values<float, 8> eight;
  factor.values.from(int64_t{expert} * a.rank * factor.columns).specialize([&](InputFloats own) {
#pragma unroll
    for (uint32_t i = 0; i < 8; ++i) {
      uint32_t hidden = 8 * part + quad, column = 8 * in_quad + i;
      if (factor.expands) {
        hidden = kSlab * (part / 2) + i / 2 % 2 * 8 + 2 * in_quad + i % 2;
        column = quad / 2 * 8 + part % 2 * 4 + i / 4 * 2 + quad % 2;
      }
      column += kGroupColumns * group;
      const int64_t at = factor.rank_is_last ? int64_t{column} * a.rank + hidden
                                             : int64_t{hidden} * factor.columns + column;
      const bool exists = hidden < a.rank && column < factor.columns;
      const float value = own[exists ? at : 0];
      eight.values[i] = exists ? value : 0;
    }
  });
  reinterpret_cast<uint4*>(factor.packed)[index] = as_bfloats(eight);
}

}  // namespace

void pack_factors(const FactorPacking& packing, const Queue& queue) {
  const uint32_t columns = std::max(packing.factors[0].columns, packing.factors[1].columns);
  const uint32_t chunks = narrow(packing.experts * packed_chunks(columns, packing.rank));
  const dim3 grid(ceil_div(chunks, kThreads), packing.factors[2].values.data ? 3 : 2);
  launch(reinterpret_cast<const void*>(pack_factor), {grid, kThreads, 0, queue.early()},
         queue.stream, packing);
}

}  // namespace jaxggml::cuda
