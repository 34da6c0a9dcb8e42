// The gradient of the experts' activations: up to 128 jobs of one expert, times 128 columns of its
// matrix. Each thread decodes one run for each step. The format is chosen at run time, since that
// branch is nothing beside a step, and one kernel for all formats is quick to compile.
#include "cuda/experts_backward/step.cuh"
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
  for (int i = 0; i < kRunValues; i += 2) {
    if constexpr (F::kSigned) {
      pairs.words[i / 2] = bfloat_pair(value_of<F>(run, i), value_of<F>(run, i + 1));
    } else {
      // In the low byte of the bfloat16 128, a code is exact, and two take each instruction.
      const auto both = [](float x) { return __floats2bfloat162_rn(x, x); };
      const uint32_t lifted = permute(run.codes.words[i / 4], 0x43, i % 4 ? 0x4342 : 0x4140);
      const auto codes = __hfma2(bits_as<__nv_bfloat162>(lifted), both(1), both(-128 - F::kZero));
      const float offset = F::kHasMin ? -run.min[i / F::kGroup] : 0;
      pairs.words[i / 2] =
          bits_as<uint32_t>(__hfma2(codes, both(run.scale[i / F::kGroup]), both(offset)));
    }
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
      : w_(product.w), expert_(expert), column_(first_column + kRunValues * run()) {
    if (product.block_values == 1) return;
    const uint32_t first = first_column / product.block_values * product.block_bytes;
    const uint32_t bytes = min(ceil_div(kGradientTile, product.block_values) * product.block_bytes,
                               w_.row_bytes - first);
    // Rows that are a step apart are aligned alike.
    const auto skipped_in = [&](uint32_t own) {
      return uint32_t(reinterpret_cast<uintptr_t>(w_.row(expert, own) + first) % 16);
    };
    const int32_t start = threadIdx.x % 4 * 16 - skipped_in(threadIdx.x / 4);
    from_ = w_.row(expert, threadIdx.x / 4) + first + start, bytes_left_ = bytes - start;
    block_ = row() * kStagedRowBytes + skipped_in(row()) +
             kRunValues * run() / product.block_values * product.block_bytes;
  }

  // For each step in turn. Four threads copy a row's part.
  JAXGGML_FN void stage(uint32_t step) {
    const uint32_t own = step * kGradientStep + threadIdx.x / 4;
    if (own >= uint32_t(w_.rows) || bytes_left_ <= 0) return;
    const uint32_t to = staged(step) + threadIdx.x / 4 * kStagedRowBytes + threadIdx.x % 4 * 16;
#pragma unroll
    for (int i = 0; i < int{kStagedRowBytes}; i += 64) {
      if (i < bytes_left_) ptx::copy_16(to + i, from_ + i, min(bytes_left_ - i, 16));
    }
    from_ += uint64_t{kGradientStep} * uint32_t(w_.row_bytes);
    if (own + kGradientStep < uint32_t(w_.rows)) {
      ptx::prefetch_line(from_ + min(int32_t(threadIdx.x % 4 * 56), bytes_left_ - 1));
    }
  }

  // Each thread has one run. Eight neighbouring threads write to different banks.
  JAXGGML_FN void decode(uint32_t step, Weights to) const {
    const uint32_t own = step * kGradientStep + row();
    RunPairs pairs{};
    if (own < uint32_t(w_.rows) && column_ < uint32_t(w_.columns)) {
      float factor = 1;
      if (w_.scale.data) [[unlikely]] {
        factor = w_.scale.at(expert_, own)[w_.scale.columns > 1 ? column_ >> kScaleTileLog2 : 0];
      }
      visit_format(w_.type, [&]<class F>(F) JAXGGML_INLINE {
        if constexpr (Blocked<F>) {
          static_assert(ceil_div<int>(kGradientTile, F::kValues) * F::kBytes + 15 + 4 <=
                        kStagedRowBytes);
          pairs = decode_run<F>(&shared_at<uint8_t>(staged(step)), block_, column_, factor);
        } else {
          pairs = load_run<F>(w_.row(expert_, own), column_, w_.columns, factor);
        }
      });
    }
    // In this order of columns, each thread of the product sums eight consecutive ones.
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* words = pairs.words + i;
      shared_at<uint4>(to.address + to.offset_of(row(), 4 * run() + i)) = {words[0], words[4],
                                                                           words[8], words[12]};
    }
  }

 private:
  JAXGGML_FN static uint32_t staged(uint32_t step) {
    return shared_start() + 2 * kGradientSlotBytes + step % 2 * kStagedBytes;
  }
  JAXGGML_FN static uint32_t run() { return threadIdx.x % 2 + threadIdx.x / 8 % 2 * 2; }
  JAXGGML_FN static uint32_t row() { return threadIdx.x / 2 % 4 + threadIdx.x / 16 * 4; }

  const Stack& w_;
  const uint32_t expert_, column_;
  // Floats need none of these.
  const uint8_t* from_ = nullptr;  // This thread's first chunk of the next step to be staged.
  int32_t bytes_left_ = 0;         // From there to the end of the tile's part of the row.
  uint32_t block_ = 0;             // Where a staged step has the block of this thread's run.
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

  const SortedJobs& sorted = product.sorted;
  const uint32_t steps =
      tile.expert < sorted.experts ? ceil_div<uint32_t>(w.rows, kGradientStep) : 0;
  const uint32_t row = threadIdx.x / 4;
  const uint32_t jobs[] = {sorted.job_at(tile, row), sorted.job_at(tile, row + kGradientTile / 2)};
  const bool has_rows = TileSums<kWgmma>::has_any_of(tile.count);
  const auto slot_of = [](uint32_t step) { return shared_start() + step % 2 * kGradientSlotBytes; };
  TileWeights weights(product, tile.expert, first_column);
  TileSums<kWgmma> own;
  if (steps > 0) weights.stage(0);
  ptx::commit_copies();
  own.template end_step<0>();
#pragma unroll 1
  for (uint32_t next = 0; next <= steps; ++next) {
    if (next > 0 && has_rows) {
      const Activations left{slot_of(next - 1)};
      own.start([&](uint32_t (&words)[4], int i) { left.load(words, 16 * warp, i); },
                Weights{left.address + kGradientOperandBytes});
    }
    if (next < steps) {
      // Rows past the tile's jobs hold anything, but their sums are never stored.
#pragma unroll
      for (uint32_t i = 0; i < 2; ++i) {
        if (jobs[i] == kNoJob) continue;
        fetch_row<kGradientStep, /*kPads=*/true>(Activations{slot_of(next)},
                                                 row + i * kGradientTile / 2, product.x, jobs[i],
                                                 next * kGradientStep);
      }
      weights.stage(next + 1);
      weights.decode(next, {slot_of(next) + kGradientOperandBytes});
    }
    ptx::commit_copies();
    own.template end_step<0>();
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint32_t job = sorted.job_at(tile, 16 * warp + lane / 4 + 8 * half);
    if (job == kNoJob) continue;
#pragma unroll
    for (int run = 0; run < kGradientTile / kRunValues; ++run) {
      Values<float, 8> eight;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        eight.values[i] = own.sums[16 * run + i / 2 * 4 + 2 * half + i % 2];
      store_chunk(product.out, job, first_column + kRunValues * run + lane % 4 * 8, w.columns,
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
