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

// `at` is the block's place in `staged`.
template <Blocked F>
JAXGGML_FN RunPairs decode_run(const uint8_t* staged, uint32_t at, uint32_t column, float factor) {
  Run run = F::decode(Block<SharedBytes<F::kBytes>>{{staged, at}, F::grid()},
                      column / kRunValues % F::kRuns);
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
JAXGGML_FN RunPairs load_run(const uint8_t* row, uint32_t column, uint32_t columns, float factor) {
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

// A tile's weights. Blocks are copied to shared memory a step ahead, since a warp that decoded them
// from global memory would touch 16 lines with each of many small loads.
class TileWeights {
 public:
  JAXGGML_FN TileWeights(const TransposedProduct& product, uint32_t expert, uint32_t first_column)
      : w_(product.w), expert_(expert), first_column_(first_column) {
    if (product.block_values == 1) return;
    first_byte_ = first_column / product.block_values * product.block_bytes;
    bytes_ = min(ceil_div(kGradientTile, product.block_values) * product.block_bytes,
                 w_.row_bytes - first_byte_);
  }

  JAXGGML_FN void stage(uint32_t step) const {
    const uint32_t chunk = threadIdx.x % 16 * 16;
    const uint8_t* from = w_.row(expert_, step * kGradientStep + threadIdx.x / 16) + first_byte_;
    // Rows that are 16 apart are aligned alike.
    const uint32_t skipped = reinterpret_cast<uintptr_t>(from) % 16;
    if (bytes_ == 0 || chunk >= skipped + bytes_) return;
    from += int32_t(chunk - skipped);
#pragma unroll
    for (uint32_t row = threadIdx.x / 16, i = 0; i < kGradientStep / 16; ++i, row += 16) {
      if (step * kGradientStep + row < uint32_t(w_.rows)) {
        ptx::copy_16(staged(step) + row * kStagedRowBytes + chunk, from,
                     min(skipped + bytes_ - chunk, 16u));
      }
      if (chunk % 128 == 0 && (step + kStepsAhead) * kGradientStep + row < uint32_t(w_.rows)) {
        ptx::prefetch_line(from + uint64_t{kStepsAhead * kGradientStep} * w_.row_bytes);
      }
      from += uint64_t{16} * w_.row_bytes;
    }
  }

  // Each thread has one run. Eight neighbouring threads write to different banks.
  JAXGGML_FN void decode(uint32_t step, uint32_t to) const {
    const uint32_t own = step * kGradientStep + row(), column = first_column_ + kRunValues * run();
    RunPairs pairs{};
    if (own < uint32_t(w_.rows) && column < uint32_t(w_.columns)) {
      const uint32_t tile = w_.scale.columns > 1 ? column >> kScaleTileLog2 : 0;
      const float factor = w_.scale.data ? w_.scale.at(expert_, own)[tile] : 1;
      const uint8_t* bytes = w_.row(expert_, own);
      visit_format(w_.type, [&]<class F>(F) JAXGGML_INLINE {
        if constexpr (Blocked<F>) {
          static_assert(ceil_div<int>(kGradientTile, F::kValues) * F::kBytes + 15 + 4 <=
                        kStagedRowBytes);
          const uint32_t at = row() * kStagedRowBytes +
                              reinterpret_cast<uintptr_t>(bytes + first_byte_) % 16 +
                              kRunValues * run() / F::kValues * F::kBytes;
          pairs = decode_run<F>(&shared_at<uint8_t>(staged(step)), at, column, factor);
        } else {
          pairs = load_run<F>(bytes, column, w_.columns, factor);
        }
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
  static constexpr uint32_t kStepsAhead = 2;  // For the L2 cache.

  JAXGGML_FN static uint32_t staged(uint32_t step) {
    return shared_start() + kGradientSharedBytes + step % 2 * kStagedBytes;
  }
  JAXGGML_FN static uint32_t run() { return threadIdx.x % 2 + threadIdx.x / 8 % 2 * 2; }
  JAXGGML_FN static uint32_t row() { return threadIdx.x / 2 % 4 + threadIdx.x / 16 * 4; }

  const Stack& w_;
  const uint32_t expert_, first_column_;
  uint32_t first_byte_ = 0, bytes_ = 0;  // Of the tile's part of a row; none for floats.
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

  const bool has_expert = tile.expert < product.sorted.experts;
  const TileWeights weights(product, tile.expert, first_column);
  if (has_expert) weights.stage(0);
  uint32_t* jobs = &shared_at<uint32_t>(shared_start() + kGradientSharedBytes + 2 * kStagedBytes);
  if (threadIdx.x < kGradientTile) jobs[threadIdx.x] = product.sorted.job_at(tile, threadIdx.x);
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
  __syncthreads();

  const auto fetch = [&](uint32_t step, uint32_t left, uint32_t right) JAXGGML_INLINE {
    weights.stage(step + 1);
    const uint32_t chunk = threadIdx.x % 8;
#pragma unroll 1
    for (uint32_t row = threadIdx.x / 8; row < tile.count; row += kGradientThreads / 8) {
      fetch_chunk(left + Activations::offset_of(row, chunk), product.x, jobs[row],
                  step * kGradientStep + 8 * chunk);
    }
    weights.decode(step, right);
  };
  // Rows past the tile's jobs hold anything, but their sums are never stored.
  const auto load_left = [&](uint32_t (&words)[4], uint32_t left, int i) {
    Activations{left}.load(words, 16 * warp, 16 * i);
  };
  float sums[kGradientTile / 2] = {};
  sum_steps<kWgmma>(sums, has_expert ? ceil_div<uint32_t>(w.rows, kGradientStep) : 0,
                    ptx::uniform(16 * (kWgmma ? warp / 4 * 4 : warp) < tile.count), fetch,
                    load_left);

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t own = jobs[16 * warp + lane / 4 + 8 * half];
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
