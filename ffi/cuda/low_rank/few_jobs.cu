// `low_rank` for a few jobs, in float32. It is all latency, so the threads load their weights
// before the activations exist. A cluster's thread blocks each multiply a slice of x, exchange the
// sums through shared memory, and write one result for each thread. Further clusters repeat the
// first half, which is quicker than a second launch.
#include <utility>

#include "cuda/launch.h"
#include "cuda/low_rank/pass.h"
#include "cuda/ptx.cuh"
#include "cuda/registers.cuh"
#include "cuda/row_chunks.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 256, kMostMembers = 8;
constexpr uint32_t kAtOnce = 4;  // The chunks of a row that a lane loads together.
static_assert(2 * kThreads / 32 == kSlab);

using Four = Values<float, 4>;

// The terms' thread blocks follow each other in blockIdx.x, and y is the job.
struct Arguments {
  uint32_t first_blocks[kMostJoinedProducts];
  FastDivisor members;  // Of a cluster.
  Start start;
  LowRankTerm terms[kMostJoinedProducts];
};

// Writes to the same place in another thread block of the cluster.
JAXGGML_FN void store_in(uint32_t member, uint32_t members, float& place, float value) {
  if (members == 1) {
    place = value;
  } else {
    JAXGGML_SM90_ASM(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;\n"
        "  st.shared::cluster.f32 [twin], %2; }" ::"r"(ptx::shared_address(&place)),
        "r"(member), "f"(value) : "memory");
  }
}

// A thread block's columns of x, in chunks of four. A warp multiplies them by two rows at a time.
struct Slice {
  uint32_t first, end;

  // Past the end, a lane repeats a chunk.
  JAXGGML_FN void load(Four (&own)[kAtOnce], InputFloats from, uint64_t row_start,
                       uint32_t batch) const {
    from.specialize([&](InputFloats known) {
#pragma unroll
      for (uint32_t i = 0; i < kAtOnce; ++i) {
        own[i] = load_floats<4>(known, row_start + 4 * min(chunk(batch, i), end - 1));
      }
    });
  }

  JAXGGML_FN static uint32_t chunk(uint32_t batch, uint32_t i) {
    return batch + 32 * i + threadIdx.x % 32;
  }
};

struct DownBatch {
  Four rows[2][kAtOnce], gains[kAtOnce];

  JAXGGML_FN void load(const LowRankTerm& term, const Slice& slice, uint64_t expert, uint32_t row,
                       uint32_t batch) {
#pragma unroll
    for (uint32_t i = 0; i < 2; ++i) {
      const uint64_t own = expert * term.rank + min(row + i, term.rank - 1);
      slice.load(rows[i], term.down, own * term.x.columns, batch);
    }
    if (term.norm.gain.data) slice.load(gains, term.norm.gain, 0, batch);
  }
};

JAXGGML_FN void load_slab(Four (&slab)[kSlab / 4], const LowRankTerm& term, uint64_t row,
                          uint32_t first) {
  term.up.specialize([&](InputFloats known) {
#pragma unroll
    for (uint32_t i = 0; i < kSlab / 4; ++i) {
      slab[i] = load_chunk<4>(known, row, first + 4 * i, term.rank);
    }
  });
}

__global__ void __launch_bounds__(kThreads, 2) low_rank_job(const __grid_constant__ Arguments a) {
  __shared__ float parts[kMostMembers][kMostRank], square_parts[kMostMembers];
  ptx::let_next_kernel_start();
  const uint32_t index = part_of(a.first_blocks, blockIdx.x);
  const LowRankTerm& term = a.terms[index];
  const uint32_t block = blockIdx.x - a.first_blocks[index], job = blockIdx.y;
  const uint32_t members = a.members.count, member = a.members.divmod(block).remainder;
  const uint32_t lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * 2;
  const uint32_t chunks = term.x.columns / 4;
  const uint32_t each = a.members.divmod(chunks + members - 1).quotient;
  const Slice slice{member * each, min(member * each + each, chunks)};
  const uint32_t column = min(block * kThreads + threadIdx.x, term.columns - 1);
  const uint64_t at = uint64_t{job} * term.columns + column;

  if (a.start == Start::kEarly || term.jobs.is_routed) ptx::wait_for_previous_kernel();
  const uint32_t id = term.jobs.is_routed ? term.jobs.ids[job] : 0;
  const uint64_t expert = id < term.jobs.experts ? id : 0;
  DownBatch down;
  Four up[kSlab / 4];
  down.load(term, slice, expert, first_row, slice.first);
  load_slab(up, term, expert * term.columns + column, 0);
  // What the registers have no room for waits in the L2 cache.
  for (uint32_t row = first_row + lane % 2; row < term.rank; row += kSlab) {
    const InputFloats own = term.down.from((expert * term.rank + row) * term.x.columns);
    const uint32_t skipped = row < kSlab ? 32 * kAtOnce : 0;
    for (uint32_t chunk = slice.first + skipped + lane / 2 * 8; chunk < slice.end; chunk += 128) {
      ptx::prefetch_line(own.from(4 * chunk).data);
    }
  }
  if (members > 1) ptx::sync_cluster();  // The others must have started before this writes to them.

  ptx::wait_for_previous_kernel();
  const Residual::Bits residual = term.residual.at(at);
  const bool normalizes = term.norm.gain.data;
#pragma unroll 1
  for (uint32_t row = first_row; row < term.rank; row += kSlab) {
    float sums[2] = {}, squares = 0;
#pragma unroll 1
    for (uint32_t batch = slice.first; batch < slice.end; batch += 32 * kAtOnce) {
      Four x[kAtOnce];
      slice.load(x, term.x.values, term.x.row_of(job) * term.x.columns, batch);
      if (row != first_row || batch != slice.first) down.load(term, slice, expert, row, batch);
#pragma unroll
      for (uint32_t i = 0; i < kAtOnce; ++i) {
        if (Slice::chunk(batch, i) >= slice.end) continue;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float value = normalizes ? x[i][j] * down.gains[i][j] : x[i][j];
          squares += x[i][j] * x[i][j];
          sums[0] += value * down.rows[0][i][j], sums[1] += value * down.rows[1][i][j];
        }
      }
    }
    sums[0] = sum_of_lanes(sums[0]), sums[1] = sum_of_lanes(sums[1]);
    squares = sum_of_lanes(squares);
    if (lane / 2 >= members) continue;
    store_in(lane / 2, members, parts[member][row + lane % 2], lane % 2 ? sums[1] : sums[0]);
    if (row == 0 && lane % 2 == 0) store_in(lane / 2, members, square_parts[member], squares);
  }
  members > 1 ? ptx::sync_cluster_with_memory() : __syncthreads();

  float y = 0, squares = 0;
#pragma unroll 1
  for (uint32_t first = 0; first < term.rank; first += kSlab) {
    if (first > 0) load_slab(up, term, expert * term.columns + column, first);
    float hidden = 0;
#pragma unroll
    for (uint32_t i = 0; i < kMostMembers; ++i) {
      if (i < members && first + lane < term.rank) hidden += parts[i][first + lane];
      if (i < members && first == 0) squares += square_parts[i];
    }
#pragma unroll
    for (uint32_t i = 0; i < kSlab; ++i) y += __shfl_sync(~0u, hidden, i) * up[i / 4][i % 4];
  }
  if (normalizes) y *= term.norm.factor(squares, term.x.columns);
  if (block * kThreads + threadIdx.x >= term.columns) return;
  term.out.store(at, term.residual.add(residual, id < term.jobs.experts ? y : 0));
}

}  // namespace

void add_for_few_jobs(std::span<const LowRankTerm> terms, const Queue& queue) {
  const uint32_t members = queue.path == Path::kHopper ? kMostMembers : 1;
  Arguments a{.members = members, .start = queue.start};
  std::ranges::fill(a.first_blocks, UINT32_MAX);
  uint32_t blocks = 0;
  for (size_t i = 0; i < terms.size(); ++i) {
    a.terms[i] = terms[i];
    const uint32_t own = round_up(ceil_div(terms[i].columns, kThreads), members);
    a.first_blocks[i] = std::exchange(blocks, blocks + own);
  }
  const auto* kernel = reinterpret_cast<const void*>(low_rank_job);
  prefer_max_shared_memory(kernel);
  launch(kernel, {dim3(blocks, terms[0].jobs.count), kThreads, 0, queue.early(), members},
         queue.stream, a);
}

}  // namespace jaxggml::cuda
