#include "cuda/attention/lockstep/plan.h"

#include <tuple>

#include "cuda/attention/areas.h"
#include "cuda/attention/launches.h"
#include "cuda/rope/store_floats.h"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kMostClusterBlocks = 8;
// A cluster saves the merge kernel, unless its few thread blocks may need more turns than this.
constexpr uint32_t kMostClusterTurns = 4;
// Past these, the other kernels are quicker for a full cache, or where one sequence is much longer
// than the rest. Measured on an H200.
constexpr uint32_t kMostTurns = 8, kMostLatentTurns = 4;
// The tiled kernel reads a latent cache once for all heads, and this one for every eight.
constexpr uint32_t kMostLatentTiles = 12;

uint64_t tiles_of(const AttentionPass& a) {
  return uint64_t{a.sequences} * a.kv_heads * ceil_div(a.rows, kLockstepRows);
}

// With more tiles, keeping memory busy matters more than a quick start and end, and the other
// kernels do that better.
bool suits(const AttentionPass& a, const Card& card) {
  const bool is_plain = !(a.ragged || a.exact || a.hadamard || a.adjusts_logits());
  const bool fits = a.value_columns % 16 == 0 && (a.latent || a.key_columns <= kMostValueColumns);
  return a.tokens == 1 && is_plain && fits &&
         tiles_of(a) <= (a.latent ? kMostLatentTiles : uint32_t(card.multiprocessors));
}

// For one sequence, the streaming kernel is no quicker with wide heads, however long it is.
bool is_too_long(const AttentionPass& a, uint32_t turns) {
  if (a.latent) return turns > kMostLatentTurns;
  return turns > kMostTurns && (a.sequences > 1 || a.value_columns <= 128);
}

bool writes(const Heads& heads, const Stack& cache, const Pages& pages) {
  const auto addressing = [](const Pages& own) {
    return std::tuple(own.table, own.per_sequence, own.count, own.size.count);
  };
  return heads.rows.out == cache.data && heads.rows.type == cache.type &&
         heads.rows.columns == cache.columns && heads.count == uint32_t(cache.rows) &&
         addressing(heads.pages) == addressing(pages);
}

// Whether the store makes just the queries and the caches that attention reads.
bool can_append(const RopeStore& store, const Attention& a) {
  const auto& [queries, keys, values] = store.heads;
  const TokenLayout& layout = store.layout;
  return !a.latent && std::max(a.key_columns, a.value_columns) <= kMostAppendedColumns &&
         !layout.is_ragged && layout.row.count == 1 && layout.sequences == a.sequences &&
         a.sequences <= kMostAppendedTokens && store.queries_out.data == a.q.data &&
         queries.count == a.heads && writes(keys, a.k, a.pages) && writes(values, a.v, a.pages) &&
         stores_floats(store);
}

}  // namespace

bool attend_in_lockstep(const AttentionPass& common, const RopeStore* store, Workspace workspace,
                        const Card& card, const Queue& queue) {
  const std::optional<Factors> factors = copied_type(common);
  if (!factors || !suits(common, card) || (store && !can_append(*store, common))) return false;
  const LockstepKernel kernel = lockstep_kernel(common, *factors, store);
  const uint32_t tiles = tiles_of(common), splits = std::max(card.multiprocessors / tiles, 1u);
  const uint32_t turns = ceil_div(common.capacity, kernel.turn_steps * kLockstepStep);
  if (is_too_long(common, ceil_div(turns, splits)) || kernel.shared_bytes > card.shared_bytes)
    return false;

  LockstepPass pass{common};
  pass.key_position_bytes = uint64_t(pass.k.rows) * pass.k.row_bytes;
  pass.value_position_bytes = uint64_t(pass.v.rows) * pass.v.row_bytes;
  pass.start = queue.start;
  if (store) pass.store = *store;
  pass.fewest_steps = kernel.turn_steps;
  pass.round = {0, pass.sequences, 0, pass.kv_heads};

  const uint32_t cluster = std::min(splits, kMostClusterBlocks);
  pass.clustered = card.path == Path::kHopper && turns <= cluster * kMostClusterTurns;
  const dim3 grid =
      divide(pass, kLockstepRows, kLockstepStep, tiles * (pass.clustered ? cluster : splits),
             /*pooled=*/false, workspace);
  allow_shared_bytes(kernel.function, card.shared_bytes);
  prefer_max_shared_memory(kernel.function);
  launch(kernel.function,
         {grid, 32 * kLockstepWarps, kernel.shared_bytes, queue.early(),
          dim3(1, pass.clustered ? grid.y : 1)},
         queue.stream, pass);
  if (!pass.clustered && grid.y > 1) merge_partials(pass, card, queue.stream);
  return true;
}

}  // namespace jaxggml::cuda
