// The gradient of the experts' activations: up to 128 jobs of one expert, times 128 columns of its
// matrix. Each thread decodes one run for each step. The format is chosen at run time, since that
// branch is nothing beside a step, and one kernel for all formats is quick to compile.
#include "cuda/experts_backward/steps.cuh"
#include "cuda/loaded_blocks.cuh"
#include "formats/list.h"

namespace jaxggml::cuda {
namespace {

using Activations = SwizzledTile<kGradientTile>;
using Weights = SwizzledTile<kGradientStep>;

// 32 values in bfloat16.
struct RunPairs {
  uint32_t words[kRunValues / 2];
};

template <Blocked F>
JAXGGML_FN RunPairs decode_run(const uint8_t* row, uint32_t column, uint32_t, float factor) {
  const uint8_t* block = row + column / F::kValues * F::kBytes;
  Run run =
      F::decode(Block<MemoryBytes<F::kBytes>>{{block}, F::grid()}, column / kRunValues % F::kRuns);
#pragma unroll
  for (int i = 0; i < kRunValues / F::kGroup; ++i) run.scale[i] *= factor, run.min[i] *= factor;
  RunPairs pairs;
#pragma unroll
  for (int i = 0; i < kRunValues / 2; ++i) {
    pairs.words[i] = bfloat_pair(value_of<F>(run, 2 * i), value_of<F>(run, 2 * i + 1));
  }
  return pairs;
}

template <class F>
JAXGGML_FN RunPairs decode_run(const uint8_t* row, uint32_t column, uint32_t columns,
                               float factor) {
  using Eight = Values<typename F::Storage, 8>;
  const auto* stored = reinterpret_cast<const F::Storage*>(row) + column;
  RunPairs pairs;
#pragma unroll
  for (int first = 0; first < kRunValues; first += 8) {
    Eight eight{};
    if (columns % 8 == 0) {
      if (column + first < columns) eight = *reinterpret_cast<const Eight*>(stored + first);
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (column + first + i < columns) eight.values[i] = stored[first + i];
      }
    }
    const auto value = [&](int i) { return factor * F::value(eight.values[i], 0); };
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      pairs.words[(first + i) / 2] = bfloat_pair(value(i), value(i + 1));
    }
  }
  return pairs;
}

// A thread's run of each step. Eight neighbouring threads write to different banks.
class RunDecoder {
 public:
  JAXGGML_FN RunDecoder(const Stack& w, uint32_t expert, uint32_t first_column)
      : w_(w), expert_(expert), column_(first_column + kRunValues * run()) {}

  JAXGGML_FN void decode(uint32_t step, uint32_t to) const {
    const uint32_t own = step * kGradientStep + row();
    RunPairs pairs{};
    if (own < uint32_t(w_.rows) && column_ < uint32_t(w_.columns)) {
      const uint32_t tile = w_.scale.columns > 1 ? column_ >> kScaleTileLog2 : 0;
      const float factor = w_.scale.data ? w_.scale.at(expert_, own)[tile] : 1;
      const uint8_t* bytes = w_.row(expert_, own);
      visit_format(w_.type, [&]<class F>(F) JAXGGML_INLINE {
        if (own + kGradientStep < uint32_t(w_.rows)) {
          const uint64_t in_row = uint64_t{column_} * F::kBytes / F::kValues;
          ptx::prefetch_to_l1(bytes + uint64_t{kGradientStep} * w_.row_bytes + in_row);
        }
        pairs = decode_run<F>(bytes, column_, w_.columns, factor);
      });
    }
    // In this order of columns, each thread of the product sums eight consecutive ones.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* words = pairs.words + i;
      shared_at<uint4>(to + Weights::offset_of(row(), 4 * run() + i)) = {words[0], words[4],
                                                                         words[8], words[12]};
    }
  }

 private:
  JAXGGML_FN static uint32_t run() { return threadIdx.x % 2 + threadIdx.x / 8 % 2 * 2; }
  JAXGGML_FN static uint32_t row() { return threadIdx.x / 2 % 4 + threadIdx.x / 16 * 4; }

  const Stack& w_;
  const uint32_t expert_, column_;
};

template <bool kWgmma>
JAXGGML_FN void multiply(const TransposedProduct& product) {
  ptx::wait_for_previous_kernel();
  const Stack& w = product.w;
  const uint32_t column_tiles = ceil_div<uint32_t>(w.columns, kGradientTile);
  const JobRange tile = product.sorted.tiles[blockIdx.x / column_tiles];
  if (tile.count == 0) return;
  const uint32_t first_column = blockIdx.x % column_tiles * kGradientTile;
  const uint32_t warp = ptx::uniform(threadIdx.x / 32), lane = threadIdx.x % 32;

  const RunDecoder decoder(w, tile.expert, first_column);
  const uint32_t row = threadIdx.x / 2, job = job_at(product.sorted, tile, row);
  const auto fetch = [&](uint32_t step, uint32_t left, uint32_t right) JAXGGML_INLINE {
#pragma unroll 1
    for (uint32_t chunk = threadIdx.x % 2; chunk < kGradientStep / 8; chunk += 2) {
      fetch_chunk(left + Activations::offset_of(row, chunk), product.x, job,
                  step * kGradientStep + 8 * chunk);
    }
    decoder.decode(step, right);
  };
  const auto load_left = [&](uint32_t (&words)[4], uint32_t left, int i) {
    Activations{left}.load(words, 16 * warp, 16 * i);
  };
  const bool is_routed = tile.expert < product.sorted.experts;
  float sums[kGradientTile / 2] = {};
  sum_steps<kWgmma>(sums, is_routed ? ceil_div<uint32_t>(w.rows, kGradientStep) : 0,
                    ptx::uniform(16 * (kWgmma ? warp / 4 * 4 : warp) < tile.count), fetch,
                    load_left);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t own = job_at(product.sorted, tile, 16 * warp + lane / 4 + 8 * half);
    if (own == kNoJob) continue;
#pragma unroll
    for (int run = 0; run < kGradientTile / kRunValues; ++run) {
      Values<float, 8> eight;
#pragma unroll
      for (int i = 0; i < 8; ++i) eight.values[i] = sums[16 * run + i / 2 * 4 + 2 * half + i % 2];
      store_chunk(product.out, own, first_column + kRunValues * run + lane % 4 * 8, w.columns,
                  eight);
    }
  }
}

template <bool kWgmma>
__global__ void __launch_bounds__(kGradientThreads, 2)
    multiply_transposed(const __grid_constant__ TransposedProduct product) {
  if constexpr (TileProducts<kWgmma>::kAvailable) {
    multiply<kWgmma>(product);
  } else {
    __trap();  // The host never chooses what the card lacks.
  }
}

}  // namespace

const void* transposed_kernel(bool wgmma) {
  return reinterpret_cast<const void*>(wgmma ? multiply_transposed<true>
                                             : multiply_transposed<false>);
}

}  // namespace jaxggml::cuda
