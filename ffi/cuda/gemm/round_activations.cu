// Brings activations into the form that the int8 GEMM reads. A thread block takes one token.
#include "cuda/gemm/pass.h"
#include "cuda/gemm/rotation.cuh"
#include "cuda/launch.h"
#include "cuda/matmul/packed_token.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kWarps = 4;
constexpr uint32_t kChunksAtOnce = 4;  // So that enough loads are in flight.

JAXGGML_FN uint4 pairs_of(const auto& x) {
  return {x.bfloat_word(0), x.bfloat_word(1), x.bfloat_word(2), x.bfloat_word(3)};
}

template <class T, bool kNorm>
__global__ void __launch_bounds__(32 * kWarps)
    round_tokens(const __grid_constant__ TokenRounding own) {
  const PackedToken token(own, blockIdx.x);
  if (!token.exists) return;
  const Rotation rotation;
  const uint32_t lane = threadIdx.x % 32, chunks = own.panels.per_tile / kChunkPanels;
  float squares = 0;
  for (uint32_t first = threadIdx.x / 32; first < chunks; first += kChunksAtOnce * kWarps) {
    const auto column = [&](uint32_t i) { return (first + i * kWarps) * kChunkColumns + 8 * lane; };
    Values<T, 8> loaded[kChunksAtOnce];
#pragma unroll
    for (uint32_t i = 0; i < kChunksAtOnce; ++i)
      loaded[i] = token.from<T, 8>(column(i), /*aligned=*/true);
#pragma unroll
    for (uint32_t i = 0; i < kChunksAtOnce; ++i) {
      const uint32_t chunk = first + i * kWarps;
      if (chunk >= chunks) break;
      const auto [codes, scale] = rotation(
          kNorm ? pairs_of(token.times_gains(loaded[i], column(i), squares)) : pairs_of(loaded[i]));
      reinterpret_cast<uint2*>(token.place_of(column(i) / 16))[lane % 2] = codes;
      if (lane == 0) own.chunk_scales[chunk * own.tiles.slots + blockIdx.x] = scale;
    }
  }
  const float factor = kNorm ? token.norm_factor<kWarps>(squares) : 1;
  if (threadIdx.x > 0) return;
  own.panels.token_scales[blockIdx.x] = factor;
  if (own.cells)
    own.cells[blockIdx.x] = own.store.cell_of(token.input, own.store.heads[RopeStore::kKeys].pages);
}

}  // namespace

void round_activations(const TokenRounding& own, const Queue& queue) {
  const void* kernel;
  visit_float_type(own.product.x.type, [&]<class T>(T) {
    kernel = reinterpret_cast<const void*>(own.product.norm.gain.data ? round_tokens<T, true>
                                                                      : round_tokens<T, false>);
  });
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = dim3(own.tiles.slots), .threads = 32 * kWarps, .early = queue.early()},
         queue.stream, own);
}

}  // namespace jaxggml::cuda
