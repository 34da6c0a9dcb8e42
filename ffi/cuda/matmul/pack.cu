// Rounds activations to bfloat16 or FP8, and lays them out as panels. blockIdx.x picks the token.
#include <cuda_fp8.h>

#include <algorithm>
#include <cfloat>

#include "cuda/launch.h"
#include "cuda/matmul/panels.cuh"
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

  template <class T>
  JAXGGML_FN Eight<T> eight_from(uint32_t column) const {
    const T* from =
        static_cast<const T*>(packing_.x.data) + uint64_t{job} * packing_.columns + column;
    Eight<T> eight{};
    if (packing_.columns % 8 == 0) {
      if (column < packing_.columns) eight = *reinterpret_cast<const Eight<T>*>(from);
    } else {
#pragma unroll
      for (uint32_t i = 0; i < 8; ++i) {
        if (column + i < packing_.columns) eight.values[i] = from[i];
      }
    }
    return eight;
  }

  // Stores the token's i-th chunk, counted through all panels.
  JAXGGML_FN void store(uint32_t i, uint4 chunk) const {
    const uint64_t panel = uint64_t{tile_} * packing_.panels.per_tile + i / 8;
    auto* row = reinterpret_cast<uint4*>(packing_.panels.data +
                                         (panel * packing_.tiles.size + in_tile_) * kPanelBytes);
    row[swizzle(i % 8, in_tile_)] = chunk;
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
  const uint32_t share = packing.share_values, gap = packing.interleaved ? share : 2;
  for (uint32_t i = blockIdx.y * kThreads + threadIdx.x; i < 8 * packing.panels.per_tile;
       i += gridDim.y * kThreads) {
    const uint32_t column = first_column(i / 8, share) +
                            (packing.interleaved ? i % 8 * 2 : i % 8 / 2 * share + i % 2 * 8);
    const auto word = [&](uint32_t at) {
      return bfloat_pair(token.at<T>(at), token.at<T>(at + 1));
    };
    token.store(i,
                {word(column), word(column + gap), word(column + 2 * gap), word(column + 3 * gap)});
  }
}

// The columns of one chunk of FP8. With shares of 32 bytes, chunks are in the order of the columns.
template <class T>
struct Sixteen {
  JAXGGML_FN Sixteen(const Token& token, uint32_t chunk)
      : halves{token.eight_from<T>(16 * chunk), token.eight_from<T>(16 * chunk + 8)} {}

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

  Eight<T> halves[2];
};

// The largest of the threads' magnitudes, whose bits sort as integers do.
JAXGGML_FN float block_peak(float own) {
  __shared__ int peaks[kFp8Threads / 32];
  const int of_warp = __reduce_max_sync(~0u, bits_as<int>(own));
  if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = of_warp;
  __syncthreads();
  return bits_as<float>(__reduce_max_sync(~0u, peaks[threadIdx.x % (kFp8Threads / 32)]));
}

template <class T>
__global__ void __launch_bounds__(kFp8Threads) pack_fp8(const __grid_constant__ Packing packing) {
  ptx::let_next_kernel_start();
  const Token token(packing);
  if (!token.exists) return;
  const Fp8Activations& given = packing.fp8;
  const uint32_t chunks = 8 * packing.panels.per_tile;
  const Sixteen<T> first(token, threadIdx.x);  // Only longer rows are read twice.

  float scale;
  if (given.scales) {
    scale = given.scales[given.scale_per_token ? token.job : 0];
  } else {
    float peak = first.peak();
    for (uint32_t i = threadIdx.x + kFp8Threads; i < chunks; i += kFp8Threads) {
      peak = fmaxf(peak, Sixteen<T>(token, i).peak());
    }
    scale = fmaxf(block_peak(peak) * (1 / kLargestFp8), FLT_MIN);
  }
  if (threadIdx.x == 0) packing.panels.token_scales[blockIdx.x] = scale;

  const float factor = given.rounded || scale == 0 ? 1 : 1 / scale;
  if (threadIdx.x < chunks) token.store(threadIdx.x, first.rounded(factor));
  for (uint32_t i = threadIdx.x + kFp8Threads; i < chunks; i += kFp8Threads) {
    token.store(i, Sixteen<T>(token, i).rounded(factor));
  }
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
  launch(kernel, {dim3(tokens, to_fp8 ? 1 : parts), to_fp8 ? kFp8Threads : kThreads}, stream,
         packing);
}

}  // namespace jaxggml::cuda
