// rope_store into caches of plain floats. Nothing is encoded in blocks, so a thread takes eight
// columns from its load to its store, and threads meet only for a norm's sum.
#include "cuda/launch.h"
#include "cuda/ptx.cuh"
#include "cuda/rope/eight.cuh"
#include "cuda/rope/store_floats.h"
#include "cuda/scan.cuh"
#include "formats/types/bf16.h"
#include "formats/types/f16.h"
#include "formats/types/f32.h"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 128;

// Each thread block takes queries, keys or values only.
struct Part {
  uint32_t first_block, groups;
  FastDivisor head_groups, token_heads;
  OutputFloats out;
};

struct Arguments : RopeStore {
  Part parts[3];
  Start start;
};

__global__ void __launch_bounds__(kThreads, 8) rope_groups(const __grid_constant__ Arguments a) {
  ptx::let_next_kernel_start();
  if (a.start == Start::kEarly) ptx::wait_for_previous_kernel();
  const uint32_t kind =
      (blockIdx.x >= a.parts[1].first_block) + (blockIdx.x >= a.parts[2].first_block);
  const Part& part = a.parts[kind];
  const Heads& heads = a.heads[kind];
  // Threads past the end repeat the last group, since a norm's shuffles need whole warps.
  const uint32_t wanted = (blockIdx.x - part.first_block) * kThreads + threadIdx.x;
  const uint32_t group = min(wanted, part.groups - 1);
  const auto [row, in_head] = part.head_groups.divmod(group);
  const auto [token, head] = part.token_heads.divmod(row);
  const uint32_t column = 8 * in_head, columns = 8 * part.head_groups.count;
  const TurnedEight own(heads, token, column);
  const int32_t cell = kind == RopeStore::kQueries ? token : a.cell_of(token, heads.pages);

  ptx::wait_for_previous_kernel();
  TurnedEight::Loaded loaded;
  heads.rows.x.specialize([&](InputFloats from) { loaded = own.load(from, uint64_t{8} * group); });
  float factor = 1;
  if (heads.norm.gain.data)
    factor = heads.norm.factor(sum_of_neighbours(loaded.squares(), columns / 8), columns);
  if (wanted < part.groups && cell != Pages::kNoCell) {
    store_floats(part.out, (int64_t{cell} * heads.count + head) * columns + column,
                 own.apply(loaded, factor));
  }
}

bool suits(const Heads& heads, OutputFloats out) {
  const uint64_t columns = heads.rows.columns;
  const bool sums_in_a_warp = std::has_single_bit(columns) && columns <= 8 * 32;
  return columns > 0 && turns_in_eights(heads.rotation, columns) && heads.hadamard_width == 1 &&
         (sums_in_a_warp || !heads.norm.gain.data) &&
         are_aligned({heads.rows.x.data, out.data, heads.rotation.cos, heads.rotation.sin,
                      heads.norm.gain.data});
}

uint64_t groups_of(const RopeStore& problem, const Heads& heads) {
  return uint64_t(problem.layout.count) * heads.count * (heads.rows.columns / 8);
}

constexpr RopeStore::Kind kKinds[] = {RopeStore::kQueries, RopeStore::kKeys, RopeStore::kValues};

}  // namespace

std::optional<OutputFloats> plain_floats(const RopeStore& problem, RopeStore::Kind kind) {
  const Encoding& cache = problem.heads[kind].rows;
  if (kind == RopeStore::kQueries) return problem.queries_out;
  if (cache.scale.data) return std::nullopt;
  if (cache.type == F32::kId) return OutputFloats{cache.out, FloatType::kF32};
  if (cache.type == F16::kId) return OutputFloats{cache.out, FloatType::kF16};
  if (cache.type == BF16::kId) return OutputFloats{cache.out, FloatType::kBF16};
  return std::nullopt;
}

bool stores_floats(const RopeStore& problem) {
  return std::ranges::all_of(kKinds, [&](RopeStore::Kind kind) {
    const Heads& heads = problem.heads[kind];
    const auto out = plain_floats(problem, kind);
    return heads.count == 0 ||
           (out && suits(heads, *out) && groups_of(problem, heads) <= INT32_MAX);
  });
}

void rope_store_floats(const RopeStore& problem, const Queue& queue) {
  Arguments a{problem, {}, queue.start};
  uint32_t blocks = 0;
  for (const auto kind : kKinds) {
    const Heads& heads = problem.heads[kind];
    a.parts[kind].first_block = blocks;
    if (heads.count == 0) continue;
    const uint32_t groups = groups_of(problem, heads);
    a.parts[kind] = {blocks, groups, uint32_t(heads.rows.columns / 8), heads.count,
                     *plain_floats(problem, kind)};
    blocks += ceil_div(groups, kThreads);
  }
  const auto* kernel = reinterpret_cast<const void*>(rope_groups);
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = dim3(blocks), .threads = kThreads, .early = queue.early()}, queue.stream,
         a);
}

}  // namespace jaxggml::cuda
