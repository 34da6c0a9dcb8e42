// `low_rank` for many jobs. A thread block has 16 of one expert, and its warps take alternate
// groups of columns. All operands go straight from global memory to the registers that `mma` reads.
#include "cuda/card.h"
#include "cuda/low_rank/pass.h"
#include "cuda/mma_ptx.cuh"
#include "cuda/registers.cuh"
#include "cuda/row_chunks.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kMostWarps = 16;
constexpr uint32_t kSlabSums = kLowRankTileJobs * kSlab;

template <int kSlabs>
class Tile {
 public:
  JAXGGML_FN Tile(const LowRankTiles& a, const JobRange& range)
      : a_(a), range_(range), has_expert_(range.expert < a.jobs.experts) {
#pragma unroll
    for (int i = 0; i < 2; ++i) jobs_[i] = a.jobs.job_at(range, lane() / 4 + 8 * i);
  }

  // This warp's part of the hidden values.
  template <class T>
  JAXGGML_FN void reduce(float (&sums)[kSlabs][8]) const {
    using Eight = Values<T, 8>;
    const uint32_t columns = a_.x.columns, groups = ceil_div(columns, kGroupColumns);
    const Eight* rows[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      rows[i] = static_cast<const Eight*>(a_.x.values.data) +
                a_.x.row_of(jobs_[i] == kNoJob ? 0 : jobs_[i]) * (columns / 8);
    }
    for (uint32_t first = warp(); first < groups && has_expert_; first += kAtOnce * warps()) {
      Eight x[kAtOnce][2] = {};
      uint4 factor[kAtOnce][2 * kSlabs];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const uint32_t group = first + i * warps(), chunk = 4 * group + lane() % 4;
        if (8 * chunk < columns) x[i][0] = rows[0][chunk], x[i][1] = rows[1][chunk];
        load_group(factor[i], a_.first, min(group, groups - 1), groups);
      }
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const auto word = [&](int row, int j) { return x[i / 2][row].bfloat_word(i % 2 * 2 + j); };
        const uint32_t left[] = {word(0, 0), word(1, 0), word(0, 1), word(1, 1)};
#pragma unroll
        for (int part = 0; part < 2 * kSlabs; ++part) {
          multiply(sums[part / 2] + part % 2 * 4, left, factor[i / 2][part], i % 2);
        }
      }
    }
  }

  // Adds up the warps' parts, and gives them to all as `mma`'s left operand.
  JAXGGML_FN void share(const float (&sums)[kSlabs][8], uint32_t (&hidden)[kSlabs][4]) const {
    __shared__ float parts[kMostWarps][kSlabSums], totals[kSlabSums];
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
#pragma unroll
      for (int i = 0; i < 8; ++i) parts[warp()][32 * i + lane()] = sums[slab][i];
      __syncthreads();
      if (const uint32_t i = warp(); i < 8) {
        float total = 0;
#pragma unroll 8
        for (uint32_t other = 0; other < warps(); ++other) total += parts[other][threadIdx.x];
        totals[threadIdx.x] = total;
        const uint32_t job = i / 2 % 2 ? jobs_[1] : jobs_[0];
        const uint32_t column = kSlab * slab + i / 4 * 8 + lane() % 4 * 2 + i % 2;
        if (a_.hidden.data && job != kNoJob && column < a_.rank) {
          a_.hidden.store(uint64_t{job} * a_.rank + column, total);
        }
      }
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        hidden[slab][i] = bfloat_pair(totals[64 * i + lane()], totals[64 * i + 32 + lane()]);
      }
    }
  }

  JAXGGML_FN void expand(const uint32_t (&hidden)[kSlabs][4]) const {
    const uint32_t groups = ceil_div(a_.columns, kGroupColumns);
    for (uint32_t first = warp(); first < groups; first += kAtOnce * warps()) {
      uint4 factor[kAtOnce][2 * kSlabs] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (has_expert_)
          load_group(factor[i], a_.second, min(first + i * warps(), groups - 1), groups);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        float sums[16] = {};
#pragma unroll
        for (int j = 0; j < 4 * kSlabs; ++j) {
          multiply(sums + j % 4 * 4, hidden[j / 4], factor[i][j / 2], j % 2);
        }
        store(sums, kGroupColumns * (first + i * warps()) + lane() % 4 * 8);
      }
    }
  }

 private:
  static constexpr int kAtOnce = 4 / kSlabs;  // The groups whose loads are in flight together.

  JAXGGML_FN static uint32_t lane() { return threadIdx.x % 32; }
  JAXGGML_FN static uint32_t warp() { return threadIdx.x / 32; }
  JAXGGML_FN static uint32_t warps() { return blockDim.x / 32; }

  JAXGGML_FN void load_group(uint4 (&chunks)[2 * kSlabs], const uint8_t* packed, uint32_t group,
                             uint32_t groups) const {
    const uint64_t first = (uint64_t{range_.expert} * groups + group) * 2 * kSlabs * 32 + lane();
#pragma unroll
    for (int i = 0; i < 2 * kSlabs; ++i) {
      chunks[i] = reinterpret_cast<const uint4*>(packed)[first + 32 * i];
    }
  }

  JAXGGML_FN static void multiply(float* sums, const uint32_t* left, uint4 chunk, int half) {
    const uint32_t right[] = {half ? chunk.z : chunk.x, half ? chunk.w : chunk.y};
    ptx::mma<Factors::kBfloat>(sums, left, right);
  }

  JAXGGML_FN void store(const float (&sums)[16], uint32_t column) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (jobs_[row] == kNoJob || column >= a_.columns) continue;
      const uint64_t at = uint64_t{jobs_[row]} * a_.columns + column;
      Values<float, 8> y{};
      if (a_.residual.values.data) y = load_floats<8>(a_.residual.values, at);
#pragma unroll
      for (int i = 0; i < 8; ++i)
        y.values[i] += a_.residual.factor * sums[i / 2 * 4 + 2 * row + i % 2];
      store_floats(a_.out, at, y);
    }
  }

  const LowRankTiles& a_;
  const JobRange range_;
  const bool has_expert_;
  uint32_t jobs_[2];
};

template <int kSlabs>
__global__ void __launch_bounds__(32 * kMostWarps, 1)
    low_rank_tile(const __grid_constant__ LowRankTiles a) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const JobRange range = a.jobs.tile(blockIdx.x);
  if (range.count == 0) return;
  const Tile<kSlabs> tile(a, range);
  float sums[kSlabs][8] = {};
  visit_float_type(a.x.values.type,
                   [&]<class T>(T) JAXGGML_INLINE { tile.template reduce<T>(sums); });
  uint32_t hidden[kSlabs][4];
  tile.share(sums, hidden);
  if (a.out.data) tile.expand(hidden);
}

}  // namespace

void multiply_tiles(const LowRankTiles& tiles, const Queue& queue) {
  const uint32_t slabs = slabs_of(tiles.rank), count = tiles.jobs.tile_count();
  const auto* kernel = reinterpret_cast<const void*>(slabs == 1   ? low_rank_tile<1>
                                                     : slabs == 2 ? low_rank_tile<2>
                                                                  : low_rank_tile<4>);
  // With enough tiles, two share an SM, and one reads while the other writes.
  const bool are_many = count >= 2u * Card::current(queue.path).multiprocessors;
  const int threads = 32 * kMostWarps / (are_many ? 2 : 1);
  launch(kernel, {count, threads, 0, queue.early()}, queue.stream, tiles);
}

}  // namespace jaxggml::cuda
