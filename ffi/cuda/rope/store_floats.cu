// rope_store into caches of plain floats. Nothing is encoded in blocks, so a thread takes eight
// columns from its load to its store, and threads meet only for a norm's sum.
#include <optional>

#include "cuda/launch.h"
#include "cuda/ptx.cuh"
#include "cuda/rope/store_floats.h"
#include "cuda/rope/turn.cuh"
#include "cuda/scan.cuh"
#include "formats/types/bf16.h"
#include "formats/types/f16.h"
#include "formats/types/f32.h"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 128;
using Eight = Values<float, 8>;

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

JAXGGML_FN Eight times(Eight x, const Eight& gains) {
#pragma unroll
  for (int i = 0; i < 8; ++i) x.values[i] *= gains[i];
  return x;
}

JAXGGML_FN Eight gains_at(const Norm& norm, uint32_t column) {
  return norm.gain.data ? load_floats<8>({norm.gain.data}, column) : Eight{1, 1, 1, 1, 1, 1, 1, 1};
}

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
  const Turn<8> turn(heads.rotation, token, column);
  const Eight gains = gains_at(heads.norm, column);
  const Eight partner_gains = gains_at(heads.norm, column + turn.distance());
  const int32_t cell = kind == RopeStore::kQueries ? token : a.cell_of(token, heads.pages);

  ptx::wait_for_previous_kernel();
  Eight x, partners;
  heads.rows.x.specialize([&](InputFloats from) {
    x = load_floats<8>(from, uint64_t{8} * group);
    partners = load_floats<8>(from, uint64_t{8} * group + turn.distance());
  });
  Eight turned = turn.apply(times(x, gains), times(partners, partner_gains));
  if (heads.norm.gain.data) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += x[i] * x[i];
    const float factor = heads.norm.factor(sum_of_neighbours(squares, columns / 8), columns);
#pragma unroll
    for (float& value : turned.values) value *= factor;
  }
  if (wanted < part.groups && cell != Pages::kNoCell) {
    store_floats(part.out, (int64_t{cell} * heads.count + head) * columns + column, turned);
  }
}

std::optional<OutputFloats> plain_floats(const Encoding& cache) {
  if (cache.scale.data) return std::nullopt;
  if (cache.type == F32::kId) return OutputFloats{cache.out, FloatType::kF32};
  if (cache.type == F16::kId) return OutputFloats{cache.out, FloatType::kF16};
  if (cache.type == BF16::kId) return OutputFloats{cache.out, FloatType::kBF16};
  return std::nullopt;
}

bool suits(const Heads& heads, OutputFloats out) {
  const uint64_t columns = heads.rows.columns;
  const bool sums_in_a_warp = std::has_single_bit(columns) && columns <= 8 * 32;
  return columns > 0 && turns_in_eights(heads.rotation, columns) && heads.hadamard_width == 1 &&
         (sums_in_a_warp || !heads.norm.gain.data) &&
         are_aligned({heads.rows.x.data, out.data, heads.rotation.cos, heads.rotation.sin,
                      heads.norm.gain.data});
}

}  // namespace

bool rope_store_floats(const RopeStore& problem, const Queue& queue) {
  Arguments a{problem, {}, queue.start};
  uint32_t blocks = 0;
  for (const auto kind : {RopeStore::kQueries, RopeStore::kKeys, RopeStore::kValues}) {
    const Heads& heads = problem.heads[kind];
    a.parts[kind].first_block = blocks;
    if (heads.count == 0) continue;
    const auto out = kind == RopeStore::kQueries ? problem.queries_out : plain_floats(heads.rows);
    const uint32_t head_groups = heads.rows.columns / 8;
    const uint64_t groups = uint64_t(problem.layout.count) * heads.count * head_groups;
    if (!out || !suits(heads, *out) || groups > INT32_MAX) return false;
    a.parts[kind] = {blocks, uint32_t(groups), head_groups, heads.count, *out};
    blocks += ceil_div<uint64_t>(groups, kThreads);
  }
  const auto* kernel = reinterpret_cast<const void*>(rope_groups);
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = dim3(blocks), .threads = kThreads, .early = queue.early()}, queue.stream,
         a);
  return true;
}

}  // namespace jaxggml::cuda
