// The pack kernels: they round activations to bfloat16 or FP8, and lay them out as panels.
#include <cuda_fp8.h>

#include <algorithm>
#include <cfloat>

#include "cuda/launch.h"
#include "cuda/matmul/packed_token.cuh"

namespace jaxggml::cuda {
namespace {

// Small enough to share a multiprocessor with the matmul, which starts while this runs.
constexpr int kThreads = 128;
constexpr uint32_t kEnoughBlocks = 1024;
constexpr int kFp8Threads = 256;
constexpr float kLargestFp8 = 448;

// One warp packs each token. A thread takes kChunksAtOnce chunks at a time, so that enough loads
// are in flight.
template <class T, bool kEvenColumns, int kChunksAtOnce>
__global__ void __launch_bounds__(kThreads) pack_bfloat(const __grid_constant__ Packing packing) {
  const PackedToken token(packing, blockIdx.x * (kThreads / 32) + threadIdx.x / 32);
  if (!token.exists) return;
  const uint32_t fragment = packing.fragment_values, gap = packing.interleaved ? fragment : 2;
  const uint32_t chunks = 8 * packing.panels.per_tile, step = gridDim.y * 32;
  for (uint32_t first = blockIdx.y * 32 + threadIdx.x % 32; first < chunks;
       first += kChunksAtOnce * step) {
    Values<T, 2> pairs[kChunksAtOnce][4];
#pragma unroll
    for (uint32_t c = 0; c < kChunksAtOnce; ++c) {
      const uint32_t i = first + c * step;
      const uint32_t column = first_column(i / 8, fragment) +
                              (packing.interleaved ? i % 8 * 2 : i % 8 / 2 * fragment + i % 2 * 8);
#pragma unroll
      for (uint32_t j = 0; j < 4; ++j)
        pairs[c][j] = token.from<T, 2>(column + j * gap, kEvenColumns);
    }
#pragma unroll
    for (uint32_t c = 0; c < kChunksAtOnce; ++c) {
      const auto word = [&](int j) { return pairs[c][j].bfloat_word(0); };
      if (first + c * step < chunks)
        *token.place_of(first + c * step) = {word(0), word(1), word(2), word(3)};
    }
  }
}

// The columns of one chunk of FP8. With fragments of 32 bytes, chunks are in the order of the
// columns.
template <class T, bool kNorm>
struct Sixteen {
  JAXGGML_FN Sixteen(const PackedToken& token, uint32_t chunk, float& squares) {
#pragma unroll
    for (uint32_t i = 0, column = 16 * chunk; i < 2; ++i, column += 8) {
      const auto x = token.from<T, 8>(column, token.columns() % 8 == 0);
      if constexpr (kNorm)
        halves[i] = token.times_gains(x, column, squares);
      else
        halves[i] = x;
    }
  }

  JAXGGML_FN float operator[](int i) const { return halves[i / 8][i % 8]; }

  // Without NaNs, which stay NaN in FP8 and so reach the token's results.
  JAXGGML_FN float peak() const {
    float peak = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) peak = fmaxf(peak, fabsf((*this)[i]));
    return peak;
  }

  JAXGGML_FN uint4 rounded(float factor) const {
    const auto pair = [&](int i) -> uint32_t {
      return __nv_cvt_float2_to_fp8x2({(*this)[i] * factor, (*this)[i + 1] * factor},
                                      __NV_SATFINITE, __NV_E4M3);
    };
    const auto word = [&](int i) { return pair(i) | pair(i + 2) << 16; };
    return {word(0), word(4), word(8), word(12)};
  }

  Values<std::conditional_t<kNorm, float, T>, 8> halves[2];
};

// The largest of the threads' magnitudes, whose bits sort as integers do.
JAXGGML_FN float block_peak(float own) {
  __shared__ int peaks[kFp8Threads / 32];
  const int of_warp = __reduce_max_sync(~0u, bits_as<int>(own));
  if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = of_warp;
  __syncthreads();
  return bits_as<float>(__reduce_max_sync(~0u, peaks[threadIdx.x % (kFp8Threads / 32)]));
}

// A norm comes only without given scales.
template <class T, bool kNorm = false>
__global__ void __launch_bounds__(kFp8Threads) pack_fp8(const __grid_constant__ Packing packing) {
  const PackedToken token(packing, blockIdx.x);
  if (!token.exists) return;
  const Fp8Activations& given = packing.fp8;
  const uint32_t chunks = 8 * packing.panels.per_tile;
  float squares = 0;
  const auto read = [&](uint32_t chunk) { return Sixteen<T, kNorm>(token, chunk, squares); };
  const auto first = read(threadIdx.x);  // Only longer rows are read twice.

  float scale;
  if (given.scales) {
    scale = given.scales[given.scale_per_token ? token.input : 0];
  } else {
    float peak = first.peak();
    for (uint32_t i = threadIdx.x + kFp8Threads; i < chunks; i += kFp8Threads) {
      peak = fmaxf(peak, read(i).peak());
    }
    scale = fmaxf(block_peak(peak) * (1 / kLargestFp8), FLT_MIN);
  }
  const float norm = kNorm ? token.norm_factor<kFp8Threads / 32>(squares) : 1;
  if (threadIdx.x == 0) packing.panels.token_scales[blockIdx.x] = scale * norm;

  const float factor = given.rounded || scale == 0 ? 1 : 1 / scale;
  if (threadIdx.x < chunks) *token.place_of(threadIdx.x) = first.rounded(factor);
  for (uint32_t i = threadIdx.x + kFp8Threads; i < chunks; i += kFp8Threads) {
    *token.place_of(i) = read(i).rounded(factor);
  }
}

const void* kernel_for(const Packing& packing, bool long_loop) {
  if (packing.fp8.rounded) return reinterpret_cast<const void*>(pack_fp8<__nv_fp8_e4m3>);
  void (*kernel)(Packing);
  visit_float_type(packing.product.x.type, [&]<class T>(T) {
    kernel = packing.product.norm.gain.data   ? pack_fp8<T, true>
             : packing.panels.token_scales    ? pack_fp8<T>
             : packing.product.up.columns % 2 ? pack_bfloat<T, false, 1>
             : long_loop                      ? pack_bfloat<T, true, 4>
                                              : pack_bfloat<T, true, 1>;
  });
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace

void pack(const Packing& packing, bool early, cudaStream_t stream) {
  const uint32_t slots = packing.tiles.slots;
  const uint32_t parts = ceil_div(8 * packing.panels.per_tile, 32u);
  LaunchShape shape{.grid = dim3(slots), .threads = kFp8Threads, .early = early};
  if (!packing.panels.token_scales) {
    const uint32_t blocks = ceil_div(slots, kThreads / 32u);
    shape.grid = dim3(blocks, std::min(parts, ceil_div(kEnoughBlocks, blocks)));
    shape.threads = kThreads;
  }
  const void* kernel = kernel_for(packing, parts > shape.grid.y);
  prefer_max_shared_memory(kernel);
  launch(kernel, shape, stream, packing);
}

}  // namespace jaxggml::cuda
