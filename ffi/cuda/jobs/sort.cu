// Sorts jobs by expert. Unlike the forward pass's grouping, the order is the same in every run,
// because the weights' gradients are summed in it. Each expert's thread block reads all the ids.
#include "cuda/jobs/jobs.h"
#include "cuda/launch.h"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kMostWarps = 32;
constexpr uint32_t kFewestWarpJobs = 256;

__global__ void __launch_bounds__(32 * kMostWarps) sort(const __grid_constant__ SortedJobs sorted) {
  __shared__ uint2 of_warps[kMostWarps];
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const uint32_t expert = blockIdx.x, lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const uint32_t warps = blockDim.x / 32, each = ceil_div(sorted.count, 32 * warps);
  const uint32_t first_job = 32 * each * warp + lane;
  const auto expert_of = [&](uint32_t job) {
    const uint32_t id = sorted.ids[min(job, sorted.count - 1)];
    return job < sorted.count ? min(id, sorted.experts) : UINT32_MAX;
  };

  uint32_t earlier = 0, own = 0;
#pragma unroll 8
  for (uint32_t i = 0; i < each; ++i) {
    const uint32_t other = expert_of(first_job + 32 * i);
    earlier += other < expert, own += other == expert;
  }
  earlier = __reduce_add_sync(~0u, earlier), own = __reduce_add_sync(~0u, own);
  if (lane == 0) of_warps[warp] = {earlier, own};
  __syncthreads();
  const uint2 counts = lane < warps ? of_warps[lane] : uint2{};
  const uint32_t first = __reduce_add_sync(~0u, counts.x), count = __reduce_add_sync(~0u, counts.y);

  uint32_t place = first + __reduce_add_sync(~0u, lane < warp ? counts.y : 0);
#pragma unroll 8
  for (uint32_t i = 0; i < (own ? each : 0); ++i) {
    const uint32_t job = first_job + 32 * i;
    const uint32_t found = __ballot_sync(~0u, expert_of(job) == expert);
    if (found >> lane & 1) sorted.jobs[place + __popc(found & ((1u << lane) - 1))] = job;
    place += __popc(found);
  }

  // With one spare tile for each expert, its place needs only the count of earlier jobs.
  if (threadIdx.x == 0) sorted.of_experts[expert] = {expert, first, count};
  const uint32_t first_tile = first / sorted.tile_jobs;
  for (uint32_t i = threadIdx.x; i <= (first + count) / sorted.tile_jobs - first_tile;
       i += blockDim.x) {
    const uint32_t done = min(i * sorted.tile_jobs, count);
    sorted.tiles[first_tile + expert + i] = {expert, first + done,
                                             min(count - done, sorted.tile_jobs)};
  }
}

}  // namespace

void sort_jobs(SortedJobs& sorted, uint8_t* workspace, const Queue& queue) {
  sorted.tiles = reinterpret_cast<JobRange*>(workspace);
  sorted.of_experts = sorted.tiles + sorted.tile_count();
  sorted.jobs = reinterpret_cast<uint32_t*>(sorted.of_experts + sorted.experts + 1);
  const int threads = 32 * std::min(ceil_div(sorted.count, kFewestWarpJobs), kMostWarps);
  launch(reinterpret_cast<const void*>(sort), {sorted.experts + 1, threads, 0, queue.early()},
         queue.stream, sorted);
}

}  // namespace jaxggml::cuda
