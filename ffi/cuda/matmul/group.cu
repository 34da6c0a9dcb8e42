// Sorts jobs by matrix, and cuts each matrix's jobs into tiles for the tiled kernel.
//
// Every thread block counts all the ids, then places only its own range of the jobs. Reading them
// again costs less than waiting for each other, and needs no memory that grows with the experts.
// The order of tiles and of their tokens varies from run to run, but no result depends on it.
#include <algorithm>

#include "cuda/launch.h"
#include "cuda/matmul/tokens.h"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kMostThreads = 1024;
constexpr uint32_t kFewestBlockJobs = 64;
constexpr uint32_t kIdsAtOnce = 8;

struct Grouping {
  const int32_t* ids;
  uint32_t jobs;
  uint32_t block_jobs;
  uint32_t matrices;
  FastDivisor size;
  uint32_t widths[kMostWidths];
  Groups groups;
  uint8_t* out;
  uint32_t out_row_bytes;

  // The jobs without a matrix go in a bin after the last.
  JAXGGML_FN uint32_t bin_of(uint32_t job) const { return min(uint32_t(ids[job]), matrices); }
};

// Lists a matrix's tiles, for its `jobs` jobs from `slot` on. Its full tiles stay together, so that
// they run together and share the weights.
JAXGGML_FN void list_tiles(const Grouping& grouping, uint32_t matrix, uint32_t slot, uint32_t jobs,
                           uint32_t* counts) {
  const auto list = [&](uint32_t count, uint32_t tokens) {
    uint32_t width = 0;
#pragma unroll
    for (int i = 0; i < kMostWidths; ++i) width += tokens > grouping.widths[i];
    TokenTile* tiles = grouping.groups.tiles + uint64_t{width} * grouping.jobs;
    tiles += atomicAdd(counts + width, count);
#pragma unroll 1
    for (uint32_t i = 0; i < count; ++i, slot += tokens) tiles[i] = {matrix, slot, tokens};
  };
  const auto [full, rest] = grouping.size.divmod(jobs);
  if (full) list(full, grouping.size.count);
  if (rest) list(1, rest);
}

template <class Word>
JAXGGML_FN void zero_unrouted_rows(const Grouping& grouping, uint32_t begin, uint32_t end) {
  for (uint32_t job = begin + threadIdx.x / 32; job < end; job += blockDim.x / 32) {
    if (grouping.bin_of(job) < grouping.matrices) continue;
    auto* row = reinterpret_cast<Word*>(grouping.out + uint64_t{job} * grouping.out_row_bytes);
    for (uint32_t i = threadIdx.x % 32; i < grouping.out_row_bytes / sizeof(Word); i += 32) {
      row[i] = {};
    }
  }
}

__global__ void __launch_bounds__(kMostThreads)
    group_jobs(const __grid_constant__ Grouping grouping) {
  // For one bin to a thread: its jobs before this block's range, and the rest, then all of them.
  __shared__ uint32_t placed[kMostThreads], jobs_in[kMostThreads];
  __shared__ uint32_t first_slots[kMostThreads], tile_counts[kMostWidths], warp_totals[32];
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const Groups& groups = grouping.groups;
  const uint32_t begin = blockIdx.x * grouping.block_jobs, own = threadIdx.x;
  const uint32_t end = min(begin + grouping.block_jobs, grouping.jobs);

  if (own < kMostWidths) tile_counts[own] = 0;
  uint32_t slots = 0;
  bool unrouted = false;
  for (uint32_t first_bin = 0; first_bin <= grouping.matrices; first_bin += blockDim.x) {
    if (first_bin > 0) __syncthreads();
    placed[own] = jobs_in[own] = 0;
    __syncthreads();
    for (uint32_t first = own; first < grouping.jobs; first += kIdsAtOnce * blockDim.x) {
      uint32_t bins[kIdsAtOnce];
#pragma unroll
      for (uint32_t i = 0; i < kIdsAtOnce; ++i) {
        bins[i] = grouping.bin_of(min(first + i * blockDim.x, grouping.jobs - 1)) - first_bin;
      }
#pragma unroll
      for (uint32_t i = 0; i < kIdsAtOnce; ++i) {
        const uint32_t job = first + i * blockDim.x;
        if (job < grouping.jobs && bins[i] < blockDim.x) {
          atomicAdd((job < begin ? placed : jobs_in) + bins[i], 1);
        }
      }
    }
    __syncthreads();

    const uint32_t jobs = jobs_in[own] += placed[own];
    first_slots[own] = scan(jobs, slots, warp_totals);
    if (blockIdx.x == 0 && first_bin + own < grouping.matrices) {
      list_tiles(grouping, first_bin + own, first_slots[own], jobs, tile_counts);
    }
    unrouted = __syncthreads_or(first_bin + own == grouping.matrices && jobs > 0);

    for (uint32_t job = begin + own; job < end; job += blockDim.x) {
      const uint32_t matrix = grouping.bin_of(job), bin = matrix - first_bin;
      if (bin >= blockDim.x) continue;
      const uint32_t rank = atomicAdd(placed + bin, 1), slot = first_slots[bin] + rank;
      const uint32_t in_tile = grouping.size.divmod(rank).remainder;
      const uint32_t tokens = min(grouping.size.count, jobs_in[bin] - (rank - in_tile));
      groups.jobs[slot] = job;
      groups.places[job] = {matrix, slot - in_tile, matrix < grouping.matrices ? tokens : 0,
                            in_tile};
    }
  }
  if (blockIdx.x == 0 && own < kMostWidths) groups.counts[own] = tile_counts[own];

  if (unrouted && grouping.out_row_bytes % sizeof(uint4) == 0) {
    zero_unrouted_rows<uint4>(grouping, begin, end);
  } else if (unrouted) {
    zero_unrouted_rows<uint16_t>(grouping, begin, end);
  }
}

}  // namespace

void group(const Product& product, const TokenTiles& tiles, std::span<const int> widths,
           int multiprocessors, const Queue& queue) {
  const uint32_t jobs = product.jobs, matrices = product.up.count;
  Grouping grouping{
      .ids = product.ids,
      .jobs = jobs,
      .block_jobs = std::max(kFewestBlockJobs, ceil_div<uint32_t>(jobs, multiprocessors)),
      .matrices = matrices,
      .size = tiles.size,
      .groups = tiles.groups,
      .out = static_cast<uint8_t*>(product.out.data),
      .out_row_bytes = uint32_t(product.up.rows) * bytes_of(product.out.type)};
  std::ranges::fill(grouping.widths, UINT32_MAX);
  std::ranges::copy(widths, grouping.widths);
  const uint32_t wanted = std::max({matrices + 1, jobs / kIdsAtOnce, 128u});
  const int threads = std::min(round_up(wanted, 32u), kMostThreads);
  const void* kernel = reinterpret_cast<const void*>(group_jobs);
  prefer_max_shared_memory(kernel);
  launch(kernel, {dim3(ceil_div(jobs, grouping.block_jobs)), threads, 0, queue.early()},
         queue.stream, grouping);
}

}  // namespace jaxggml::cuda
