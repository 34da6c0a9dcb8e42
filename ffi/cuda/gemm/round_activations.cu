// Brings activations into the form that the int8 GEMM reads. A thread block takes one token.
#include "cuda/expert_sum.cuh"
#include "cuda/gemm/pass.h"
#include "cuda/gemm/rotation.cuh"
#include "cuda/launch.h"
#include "cuda/matmul/packed_token.cuh"
#include "cuda/registers.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kWarps = 4;

JAXGGML_FN uint4 pairs_of(const auto& x) {
  return {x.bfloat_word(0), x.bfloat_word(1), x.bfloat_word(2), x.bfloat_word(3)};
}

// `read(column)` gives eight values, or zeros past the last column.
template <bool kNorm, uint32_t kChunksAtOnce>
JAXGGML_FN void round_token(const TokenRounding& own, const PackedToken& token, auto read) {
  const Rotation rotation;
  const uint32_t lane = threadIdx.x % 32, chunks = own.panels.per_tile / kChunkPanels;
  float squares = 0;
  for (uint32_t first = threadIdx.x / 32; first < chunks; first += kChunksAtOnce * kWarps) {
    const auto column = [&](uint32_t i) { return (first + i * kWarps) * kChunkColumns + 8 * lane; };
    decltype(read(0)) loaded[kChunksAtOnce];
#pragma unroll
    for (uint32_t i = 0; i < kChunksAtOnce; ++i) loaded[i] = read(column(i));
#pragma unroll
    for (uint32_t i = 0; i < kChunksAtOnce; ++i) {
      const uint32_t chunk = first + i * kWarps;
      if (chunk >= chunks) break;
      const auto [codes, scale] = rotation(
          kNorm ? pairs_of(token.times_gains(loaded[i], column(i), squares)) : pairs_of(loaded[i]));
      reinterpret_cast<uint2*>(chunk_at(own.panels, token.slot, column(i) / 16))[lane % 2] = codes;
      if (lane == 0) own.chunk_scales[chunk * own.tiles.slots + blockIdx.x] = scale;
    }
  }
  const float factor = kNorm ? token.norm_factor<kWarps>(squares) : 1;
  if (threadIdx.x == 0) own.panels.token_scales[blockIdx.x] = factor;
}

// Finding a cell is a chain of loads. So that it holds up few thread blocks, each thread takes one.
JAXGGML_FN void find_cells(const TokenRounding& own) {
  if (!own.cells || blockIdx.x >= own.tiles.slots / (32 * kWarps)) return;
  static_assert(kGemmTileTokens % (32 * kWarps) == 0);
  const Slot slot = own.tiles.slot(blockIdx.x * 32 * kWarps + threadIdx.x);
  if (slot.exists())
    own.cells[slot.number()] = own.store.cell_of(slot.job, own.store.heads[RopeStore::kKeys].pages);
}

template <class T, bool kNorm>
__global__ void __launch_bounds__(32 * kWarps)
    round_tokens(const __grid_constant__ TokenRounding own) {
  const PackedToken token(own, blockIdx.x);
  find_cells(own);
  if (!token.exists) return;
  // Four chunks at a time, so that enough loads are in flight.
  round_token<kNorm, 4>(
      own, token, [&](uint32_t column) { return token.from<T, 8>(column, /*aligned=*/true); });
}

struct SumRounding : TokenRounding {
  ExpertBlock experts;
};

// The sums are rounded to T, the type in which they are stored, as if they were read again.
template <class T, bool kNorm>
__global__ void __launch_bounds__(32 * kWarps, 6)
    round_sums(const __grid_constant__ SumRounding own) {
  const PackedToken token(own, blockIdx.x);
  find_cells(own);
  if (!token.exists) return;
  round_token<kNorm, 1>(own, token, [&](uint32_t column) JAXGGML_INLINE {
    Values<T, 8> stored{};
    if (column >= token.columns()) return stored;
    const Eight sums = add_experts<__nv_bfloat16, 8>(own.experts, token.input, column);
#pragma unroll
    for (int i = 0; i < 8; ++i) stored.values[i] = T(sums[i]);
    return stored;
  });
}

}  // namespace

void round_activations(const TokenRounding& own, const ExpertBlock* experts, const Queue& queue) {
  const auto start = [&]<class Argument>(void (*function)(Argument), const Argument& argument) {
    const auto* kernel = reinterpret_cast<const void*>(function);
    prefer_max_shared_memory(kernel);
    launch(kernel, {.grid = dim3(own.tiles.slots), .threads = 32 * kWarps, .early = queue.early()},
           queue.stream, argument);
  };
  const bool norm = own.product.norm.gain.data;
  visit_float_type(own.product.x.type, [&]<class T>(T) {
    if (experts)
      return start(norm ? round_sums<T, true> : round_sums<T, false>, SumRounding{own, *experts});
    start(norm ? round_tokens<T, true> : round_tokens<T, false>, own);
  });
}

}  // namespace jaxggml::cuda
