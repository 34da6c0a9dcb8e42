// The pack kernels: they round activations to bfloat16 or FP8, and lay them out as panels.
#include <cuda_fp8.h>

#include <algorithm>
#include <cfloat>

#include "cuda/launch.h"
#include "cuda/matmul/packed_token.cuh"
#include "cuda/registers.cuh"

namespace jaxggml::cuda {
namespace {

// Small enough to share a multiprocessor with the matmul, which starts while this runs.
constexpr int kThreads = 128;
constexpr uint32_t kEnoughBlocks = 1024;
constexpr float kLargestFp8 = 448;

// By a whole warp.
template <class T>
JAXGGML_FN float norm_factor(const PackedToken& token, const Norm& norm) {
  constexpr uint32_t kAtOnce = 4;
  float squares = 0;
  for (uint32_t first = threadIdx.x % 32 * 8; first < token.columns(); first += kAtOnce * 256) {
    Values<T, 8> x[kAtOnce];
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i)
      x[i] = token.from<T, 8>(first + 256 * i, token.columns() % 8 == 0);
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) squares += dot_of(x[i], x[i]);
  }
  return norm.factor(sum_of_lanes(squares), token.columns());
}

// One warp packs each token. A thread takes kChunksAtOnce chunks at a time, so that enough loads
// are in flight.
template <class T, bool kEvenColumns, int kChunksAtOnce, bool kNorm>
__global__ void __launch_bounds__(kThreads, 8)
    pack_bfloat(const __grid_constant__ Packing packing) {
  const PackedToken token(packing, blockIdx.x * (kThreads / 32) + threadIdx.x / 32);
  if (!token.exists) return;
  const Norm& norm = packing.product.norm;
  const float factor = kNorm ? norm_factor<T>(token, norm) : 1;
  const uint32_t chunks = 8 * packing.panels.per_tile, step = gridDim.y * 32;
  for (uint32_t first = blockIdx.y * 32 + threadIdx.x % 32; first < chunks;
       first += kChunksAtOnce * step) {
    const auto column = [&](int i) {
      return column_in(packing.panels, first + i / 4 * step, i % 4);
    };
    Values<T, 2> pairs[4 * kChunksAtOnce];
    uint32_t words[4 * kChunksAtOnce];
#pragma unroll
    for (int i = 0; i < 4 * kChunksAtOnce; ++i)
      pairs[i] = token.from<T, 2>(column(i), kEvenColumns);
    if constexpr (kNorm) {
      norm.gain.specialize([&](InputFloats gain) JAXGGML_INLINE {
#pragma unroll
        for (int i = 0; i < 4 * kChunksAtOnce; ++i) {
          const auto normalized = [&](uint32_t j) {
            const bool is_there = column(i) + j < token.columns();
            return is_there ? pairs[i][j] * factor * gain[column(i) + j] : 0;
          };
          words[i] = bfloat_pair(normalized(0), normalized(1));
        }
      });
    } else {
#pragma unroll
      for (int i = 0; i < 4 * kChunksAtOnce; ++i) words[i] = pairs[i].bfloat_word(0);
    }
    token.for_each_slot([&](const Slot& slot) {
#pragma unroll
      for (int c = 0; c < kChunksAtOnce; ++c) {
        const uint32_t* own = words + 4 * c;
        if (first + c * step < chunks)
          *chunk_at(packing.panels, slot, first + c * step) = {own[0], own[1], own[2], own[3]};
      }
    });
  }
}

// The columns of one chunk of FP8. With fragments of 32 bytes, chunks are in the order of the
// columns.
template <class T, bool kAligned, bool kNorm>
struct Sixteen {
  JAXGGML_FN Sixteen(const PackedToken& token, uint32_t chunk, float& squares) {
#pragma unroll
    for (uint32_t i = 0, column = 16 * chunk; i < 2; ++i, column += 8) {
      const auto x = token.from<T, 8>(column, kAligned);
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
  __shared__ int peaks[kThreads / 32];
  const int of_warp = __reduce_max_sync(~0u, bits_as<int>(own));
  if (threadIdx.x % 32 == 0) peaks[threadIdx.x / 32] = of_warp;
  __syncthreads();
  return bits_as<float>(__reduce_max_sync(~0u, peaks[threadIdx.x % (kThreads / 32)]));
}

// A norm comes only without given scales.
template <class T, bool kAligned, bool kNorm = false>
__global__ void __launch_bounds__(kThreads) pack_fp8(const __grid_constant__ Packing packing) {
  const PackedToken token(packing, blockIdx.x);
  if (!token.exists) return;
  const Fp8Activations& given = packing.fp8;
  const uint32_t chunks = 8 * packing.panels.per_tile;
  float squares = 0;
  // Two chunks at a time, so that enough loads are in flight.
  const auto read = [&](uint32_t chunk) {
    return std::array{Sixteen<T, kAligned, kNorm>(token, chunk, squares),
                      Sixteen<T, kAligned, kNorm>(token, chunk + kThreads, squares)};
  };
  const auto first = read(threadIdx.x);  // Only longer rows are read twice.

  float scale;
  if (given.scales) {
    scale = given.scales[given.scale_per_token ? token.input : 0];
  } else {
    const auto peak_of = [](const auto& two) { return fmaxf(two[0].peak(), two[1].peak()); };
    float peak = peak_of(first);
    for (uint32_t i = threadIdx.x + 2 * kThreads; i < chunks; i += 2 * kThreads)
      peak = fmaxf(peak, peak_of(read(i)));
    scale = fmaxf(block_peak(peak) * (1 / kLargestFp8), FLT_MIN);
  }
  const float norm = kNorm ? token.norm_factor<kThreads / 32>(squares) : 1;
  const float factor = given.rounded || scale == 0 ? 1 : 1 / scale;
  const auto write = [&](uint32_t chunk, const auto& two) {
    const uint4 codes[] = {two[0].rounded(factor), two[1].rounded(factor)};
    token.for_each_slot([&](const Slot& slot) {
      *chunk_at(packing.panels, slot, chunk) = codes[0];
      if (chunk + kThreads < chunks) *chunk_at(packing.panels, slot, chunk + kThreads) = codes[1];
      if (chunk == 0) packing.panels.token_scales[slot.number()] = scale * norm;
    });
  };
  if (threadIdx.x < chunks) write(threadIdx.x, first);
#pragma unroll 1
  for (uint32_t i = threadIdx.x + 2 * kThreads; i < chunks; i += 2 * kThreads) write(i, read(i));
}

using Kernel = void (*)(Packing);

template <class T, bool kNorm>
Kernel kernel_for(const Packing& packing, bool long_loop) {
  const int32_t columns = packing.product.up.columns;
  if (packing.panels.token_scales)
    return columns % 8 ? pack_fp8<T, false, kNorm> : pack_fp8<T, true, kNorm>;
  constexpr int kMany = kNorm ? 2 : 4;  // The gains take registers too.
  return columns % 2 ? pack_bfloat<T, false, 1, kNorm>
         : long_loop ? pack_bfloat<T, true, kMany, kNorm>
                     : pack_bfloat<T, true, 1, kNorm>;
}

const void* kernel_for(const Packing& packing, bool long_loop) {
  const Product& product = packing.product;
  Kernel kernel;
  visit_float_type(product.x.type, [&]<class T>(T) {
    kernel = product.norm.gain.data ? kernel_for<T, true>(packing, long_loop)
                                    : kernel_for<T, false>(packing, long_loop);
  });
  if (packing.fp8.rounded)
    kernel =
        product.up.columns % 8 ? pack_fp8<__nv_fp8_e4m3, false> : pack_fp8<__nv_fp8_e4m3, true>;
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace

void pack(const Packing& packing, bool early, cudaStream_t stream) {
  const uint32_t tokens = packing.tiles.slots / packing.sharers();
  const uint32_t parts = ceil_div(8 * packing.panels.per_tile, 32u);
  LaunchShape shape{.grid = dim3(tokens), .threads = kThreads, .early = early};
  if (!packing.panels.token_scales) {
    const uint32_t blocks = ceil_div(tokens, kThreads / 32u);
    shape.grid = dim3(blocks, std::min(parts, ceil_div(kEnoughBlocks, blocks)));
  }
  const void* kernel = kernel_for(packing, parts > shape.grid.y);
  prefer_max_shared_memory(kernel);
  launch(kernel, shape, stream, packing);
}

}  // namespace jaxggml::cuda
