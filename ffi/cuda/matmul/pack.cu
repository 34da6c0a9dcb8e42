// Rounds activations to bfloat16 or FP8, and lays them out as panels. blockIdx.x picks the token.
//
// A token's part of a panel is eight chunks of four words. Word t of chunk c is the c-th of the
// words that go with the weights of a row's thread t. Chunks are swizzled as `wgmma` expects.
#include <cuda_fp8.h>

#include <algorithm>

#include "cuda/launch.h"
#include "cuda/matmul/pass.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {
namespace {

// Small enough to share a multiprocessor with the matmul, which starts while this runs.
constexpr int kThreads = 128;
constexpr int kFp8Threads = 256;
constexpr float kLargestFp8 = 448;

class Token {
 public:
  JAXGGML_FN explicit Token(const Packing& packing)
      : packing_(packing),
        tile_(blockIdx.x / packing.tiles.size),
        in_tile_(blockIdx.x % packing.tiles.size) {
    const TokenTiles::Tile tile = packing.tiles[tile_];
    exists = in_tile_ < tile.tokens;
    job = tile.first_job + in_tile_;
  }

  // Zero past the last column.
  template <class T>
  JAXGGML_FN float at(uint32_t column) const {
    const T* row = static_cast<const T*>(packing_.x.data) + uint64_t{job} * packing_.columns;
    return column < packing_.columns ? static_cast<float>(row[column]) : 0;
  }

  // Writes chunks `first`, `first + step` and so on. `word(column)` rounds kWordValues columns.
  template <int kWordValues>
  JAXGGML_FN void write_chunks(uint32_t first, uint32_t step, auto word) const {
    constexpr uint32_t kPanelShare = 8 * kWordValues;  // What one thread gives to one panel.
    const uint32_t share = packing_.share_values;
    for (uint32_t i = first; i < 8 * packing_.panels.per_tile; i += step) {
      const uint32_t panel = i / 8, chunk = i % 8;
      const uint32_t in_share = panel * kPanelShare & (share - 1);
      const uint32_t column = 4 * (panel * kPanelShare - in_share) + in_share + chunk * kWordValues;
      const uint64_t row =
          (uint64_t{tile_} * packing_.panels.per_tile + panel) * packing_.tiles.size + in_tile_;
      reinterpret_cast<uint4*>(packing_.panels.data)[8 * row + (chunk ^ in_tile_ % 8)] = {
          word(column), word(column + share), word(column + 2 * share), word(column + 3 * share)};
    }
  }

  bool exists;
  uint32_t job;

 private:
  const Packing& packing_;
  const uint32_t tile_, in_tile_;
};

template <class T>
__global__ void __launch_bounds__(kThreads) pack_bfloat(const __grid_constant__ Packing packing) {
  ptx::let_next_kernel_start();
  const Token token(packing);
  if (!token.exists) return;
  token.write_chunks<2>(blockIdx.y * kThreads + threadIdx.x, gridDim.y * kThreads, [&](uint32_t at) {
    return bits_as<uint32_t>(__floats2bfloat162_rn(token.at<T>(at), token.at<T>(at + 1)));
  });
}

// The scale that takes the token's peak to the largest FP8 value. A NaN or infinity spoils it.
template <class T>
JAXGGML_FN float own_scale(const Token& token, uint32_t columns) {
  __shared__ int peaks[kFp8Threads / 32];
  int peak = 0;
  for (uint32_t first = threadIdx.x; first < columns; first += 16 * kFp8Threads) {
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      peak = max(peak, bits_as<int>(fabsf(token.at<T>(first + i * kFp8Threads))));
    }
  }
  peak = __reduce_max_sync(~0u, peak);
  if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = peak;
  __syncthreads();
  peak = __reduce_max_sync(~0u, peaks[threadIdx.x % (kFp8Threads / 32)]);
  return fmaxf(bits_as<float>(peak) / kLargestFp8, 0x1p-126f);
}

template <class T>
__global__ void __launch_bounds__(kFp8Threads) pack_fp8(const __grid_constant__ Packing packing) {
  ptx::let_next_kernel_start();
  const Token token(packing);
  if (!token.exists) return;
  const Fp8Activations& given = packing.fp8;
  const float scale = given.scales ? given.scales[given.scale_per_token ? token.job : 0]
                                   : own_scale<T>(token, packing.columns);
  if (threadIdx.x == 0) packing.panels.token_scales[blockIdx.x] = scale;

  const float inverse = given.rounded || scale == 0 ? 1 : 1 / scale;
  const auto pair = [&](uint32_t at) -> uint32_t {
    const float2 values = {token.at<T>(at) * inverse, token.at<T>(at + 1) * inverse};
    return __nv_cvt_float2_to_fp8x2(values, __NV_SATFINITE, __NV_E4M3);
  };
  token.write_chunks<4>(threadIdx.x, kFp8Threads,
                        [&](uint32_t at) { return pair(at) | pair(at + 2) << 16; });
}

template <class T>
const void* kernel_for(bool to_fp8) {
  return reinterpret_cast<const void*>(to_fp8 ? pack_fp8<T> : pack_bfloat<T>);
}

}  // namespace

void pack(const Packing& packing, cudaStream_t stream) {
  const bool to_fp8 = packing.panels.token_scales;
  const void* kernel = packing.fp8.rounded ? reinterpret_cast<const void*>(pack_fp8<__nv_fp8_e4m3>)
                       : packing.x.type == FloatType::kF32 ? kernel_for<float>(to_fp8)
                       : packing.x.type == FloatType::kF16 ? kernel_for<__half>(to_fp8)
                                                           : kernel_for<__nv_bfloat16>(to_fp8);
  // A multiprocessor must be idle to change how much of its memory is shared.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                             cudaSharedmemCarveoutMaxShared),
        "reserving shared memory");
  const uint32_t tokens = packing.tiles.count * packing.tiles.size;
  const uint32_t parts = std::min(ceil_div<uint32_t>(8 * packing.panels.per_tile, kThreads), 1024u);
  launch(kernel, {dim3(tokens, to_fp8 ? 1 : parts), to_fp8 ? kFp8Threads : kThreads}, stream, packing);
}

}  // namespace jaxggml::cuda
