#include "cuda/matmul/small_batch/plan.h"

#include <algorithm>
#include <bit>

#include "cuda/matmul/copies.h"

namespace jaxggml::cuda {
namespace {

// These two are for one multiprocessor, and measured on an H100.
// The weights that this kernel decodes in the time that the tiled one takes to start and finish.
constexpr double kSpareValues = 200'000;
// Beyond what hides memory's latency, more bytes in flight only delay the first units.
constexpr uint32_t kBytesInFlight = 84'000;

constexpr int64_t kMostTokenTiles = 8;
constexpr uint32_t kChangeRounds =
    3;                              // What a change of tile costs, in units for every thread group.
constexpr int kMostGrouped = 1024;  // Jobs or experts, for a thread block to group on its own.
constexpr double kMostTilesPerExpert = 1.1;  // On average, over those in use.

SmallBatchCopies copies_for(const SmallBatchPass& pass, const SmallBatchKernel& kernel,
                            const Card& card) {
  const Stack& up = pass.product.up;
  if (card.path != Path::kHopper) return SmallBatchCopies::kChunks;
  if (fits_boxes(up)) return SmallBatchCopies::kBoxes;
  // Units must be whole and aligned, and a thread's columns all inside the row or all past it.
  const bool whole = pass.splits.count == 1 && up.rows % kUnitRows == 0;
  const bool even =
      up.columns % kernel.fragment_values == 0 && 4 * kernel.fragment_values == kernel.step_values;
  return whole && even ? SmallBatchCopies::kUnits : SmallBatchCopies::kChunks;
}

}  // namespace

bool suits_small_batch(const Product& product, const Card& card) {
  const Stack& up = product.up;
  const int64_t groups = int64_t{tiles_of(product, kSmallBatchTokens, kSmallBatchWidths).count} *
                         ceil_div(up.rows, kUnitRows);
  if (up.columns % 8 || groups > INT32_MAX / 2) return false;
  if (product.ids) {
    const double in_use = likely_tiles(product, INT32_MAX);
    return product.jobs <= kMostGrouped && up.count <= kMostGrouped &&
           likely_tiles(product, kSmallBatchTokens) <= kMostTilesPerExpert * in_use;
  }
  // Each tile of tokens decodes the weights again, which only small products can afford.
  const double values = double(up.count) * up.rows * up.columns * (product.gate.data ? 2 : 1);
  const int64_t tiles = ceil_div<int64_t>(product.jobs / up.count, kSmallBatchTokens);
  return tiles <= kMostTokenTiles && (tiles - 1) * values <= kSpareValues * card.multiprocessors;
}

SmallBatchLaunch plan_small_batch(const Product& product, const TokenTiles& tiles,
                                  const SmallBatchKernel& kernel, const Card& card) {
  const Stack& up = product.up;
  SmallBatchPass pass{.tiles = tiles, .gated = product.gate.data != nullptr, .product = product};
  pass.row_chunks = row_chunks(up, kernel.step_bytes);
  pass.row_pitch = row_pitch(pass.row_chunks);
  pass.slot_bytes = kUnitRows * pass.row_pitch + kSlotGapBytes;

  // A long row is split evenly among thread blocks, and short rows give a block several thread
  // groups.
  const uint32_t fixed_bytes = kSmallBatchBarrierBytes + kernel.grid_bytes;
  const uint32_t room = card.shared_bytes - fixed_bytes - small_batch_table_bytes(product);
  const uint32_t most_warps = std::min<uint32_t>(
      kSmallBatchMostWarps, room / (kSmallBatchLeastScratch + 2 * pass.slot_bytes));
  pass.steps = ceil_div(up.columns, kernel.step_values);
  pass.thread_group_warps = ceil_div(pass.steps, ceil_div(pass.steps, most_warps));
  pass.splits = ceil_div(pass.steps, pass.thread_group_warps.count);
  pass.row_groups = ceil_div(up.rows, kUnitRows);

  // With ids, the tiles are known only on the device, so one set of slices covers them all.
  const uint32_t wave = std::max(1u, card.multiprocessors / pass.splits.count);
  const uint32_t slice_sets = product.ids ? 1 : tiles.count;
  const uint32_t groups = tiles.count / slice_sets * pass.row_groups;
  pass.slices = std::clamp(wave / slice_sets, 1u, groups);
  pass.thread_groups = std::min({most_warps / pass.thread_group_warps.count,
                                 ceil_div(groups, pass.slices.count), pass.row_groups});
  // Memory is a little quicker if the slices interleave, which they can where tiles are known.
  pass.thread_group_step = product.ids ? 1 : pass.slices.count;
  pass.group_step = pass.thread_groups * pass.thread_group_step;
  pass.tile_groups = pass.row_groups + (kChangeRounds * pass.thread_groups >> pass.gated);

  const uint32_t warps = pass.thread_groups * pass.thread_group_warps.count;
  pass.copies = copies_for(pass, kernel, card);
  const bool by_thread_group = pass.copies == SmallBatchCopies::kUnits;
  if (by_thread_group) {
    pass.row_pitch = up.row_bytes;
    pass.slot_bytes = kUnitRows * up.row_bytes + kSlotGapBytes;
  }
  for (uint32_t i = 0; i <= pass.gated && pass.copies == SmallBatchCopies::kBoxes; ++i) {
    pass.boxes[i] = boxes_of(i ? product.gate : up, pass.row_pitch, kUnitRows);
  }

  // A thread group's slot is refilled a round late, so it takes one more.
  const uint32_t round_bytes = (by_thread_group ? pass.thread_groups : warps) * pass.slot_bytes;
  pass.slots =
      std::clamp<uint32_t>(std::min(kBytesInFlight / round_bytes + by_thread_group,
                                    (room - warps * kSmallBatchLeastScratch) / round_bytes),
                           2, kSmallBatchMostSlots);
  // A batch ends with all warps waiting, so spare room goes to longer ones.
  const bool roomy = 2 * warps * kSmallBatchLeastScratch + pass.slots * round_bytes <= room;
  pass.scratch_bytes = kSmallBatchLeastScratch << roomy;
  pass.batch_log2 = std::countr_zero(pass.scratch_bytes / kUnitSumBytes);
  pass.slots_offset = fixed_bytes + warps * pass.scratch_bytes;
  pass.tables_offset = pass.slots_offset + pass.slots * round_bytes;
  return {pass,
          {.grid = dim3(slice_sets * pass.slices.count * pass.splits.count),
           .threads = int(32 * warps),
           .shared_bytes = int(pass.tables_offset + small_batch_table_bytes(product))}};
}

}  // namespace jaxggml::cuda
