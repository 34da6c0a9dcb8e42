#include "cuda/matmul/plan.h"

#include <algorithm>

#include "cuda/matmul/copies.h"

namespace jaxggml::cuda {
namespace {

// In cycles of one multiprocessor, all measured on an H100.
struct Costs {
  double panel;        // Of one panel, as far as the tensor cores do not hide it,
  double panel_token;  // and more for each of its tokens.
};
constexpr Costs kMma = {.panel = 200, .panel_token = 11};
constexpr Costs kWgmma = {.panel = 210, .panel_token = 3.3};
constexpr Costs kWgmmaInPlace = {.panel = 105, .panel_token = 3.3};
constexpr double kItemCycles = 2000, kItemTokenCycles = 12;
constexpr double kLaunchCycles = 4000, kPartialSumCycles = 0.008;

// The panels that can stay in the L2 while the weights pass by.
constexpr uint64_t kBandBytes = 16 << 20;
// Past what hides memory's latency, more weights on their way only hold up the panels.
constexpr uint32_t kBytesInFlight = 66'000;

uint32_t tile_rows(const Part& part) { return part.product.gate.data ? kTileRows / 2 : kTileRows; }

uint32_t stages(const Part& part) {
  return ceil_div(part.product.up.columns, part.kernel.stage_values);
}

// The result's `bytes` may be more than the card has.
SharedLayout lay_out(const Part& part, uint32_t tile_tokens, const Card& card) {
  const MatmulKernel& kernel = part.kernel;
  SharedLayout layout{.row_chunks = row_chunks(part.product.up, kernel.stage_bytes)};
  layout.row_pitch = kernel.in_place ? kPanelBytes : row_pitch(layout.row_chunks.count);
  RingShape &weights = layout.weights, &panels = layout.panels;
  weights = {.slot_bytes = kTileRows * layout.row_pitch + (kernel.in_place ? 0 : kSlotGapBytes),
             .slots = 1};
  panels = {.slot_bytes = kernel.slot_panels * tile_tokens * kPanelBytes, .slots = 2};
  layout.bytes = weights.slot_bytes + 2 * panels.slot_bytes + kernel.grid_bytes +
                 kernel.scratch_bytes + 2 * kRingBarrierBytes + kTileScaleBytes * kMostSlots;

  const auto grow = [&](RingShape& ring, uint32_t slots) {
    while (ring.slots < slots && layout.bytes + ring.slot_bytes <= uint32_t(card.shared_bytes)) {
      ++ring.slots, layout.bytes += ring.slot_bytes;
    }
  };
  grow(weights, 2);
  grow(panels, kernel.slot_panels > 1 ? 3 : 4);
  grow(weights, kernel.in_place ? 6 : 4);
  grow(panels, kMostSlots);

  weights.offset = panels.slots * panels.slot_bytes;
  layout.grid = weights.offset + weights.slots * weights.slot_bytes;
  layout.scratch = layout.grid + kernel.grid_bytes;
  layout.barriers = layout.scratch + kernel.scratch_bytes;
  layout.tile_scales = layout.barriers + 2 * kRingBarrierBytes;
  return layout;
}

// Of one launch over `tiles` token tiles.
double cycles(const Part& part, int64_t tiles, int width, uint32_t splits, const Card& card) {
  const MatmulKernel& kernel = part.kernel;
  const Costs& costs = kernel.in_place ? kWgmmaInPlace : kernel.warpgroups ? kWgmma : kMma;
  const double panels = ceil_div(stages(part), splits) * kernel.stage_panels;
  const double item =
      panels * (costs.panel + costs.panel_token * width) + kItemCycles + kItemTokenCycles * width;
  const int64_t items = tiles * splits * ceil_div<int64_t>(part.product.up.rows, tile_rows(part));
  return kLaunchCycles + ceil_div<int64_t>(items, card.multiprocessors) * item;
}

}  // namespace

Tiling choose_tiling(std::span<const Part> parts, size_t workspace_bytes, const Card& card) {
  const Part& first = parts[0];
  const Stack& up = first.product.up;
  const bool mixed = parts.size() > 1, gated = mixed || first.product.gate.data;
  Tiling best{};
  double least = INFINITY;

  const auto consider = [&](uint32_t size, int width) {
    for (const Part& part : parts) {
      if (lay_out(part, size, card).bytes > uint32_t(card.shared_bytes)) return;
    }
    const int64_t tiles = int64_t{up.count} * ceil_div(first.product.jobs / up.count, size);
    for (uint32_t splits = 1; splits <= std::min<uint32_t>(stages(first), kMostSplits); ++splits) {
      const int64_t token_sums = splits > 1 || mixed ? int64_t{splits} * (1 + gated) * up.rows : 0;
      const size_t token_bytes =
          panel_bytes_per_token(up.columns) + (1 + token_sums) * sizeof(float);
      const int64_t slab = std::min<int64_t>(tiles, workspace_bytes / (size * token_bytes));
      if (slab == 0) return;
      const double finishing =
          token_sums ? kLaunchCycles + kPartialSumCycles * token_sums * slab * size : 0;
      const double cost =
          ceil_div(tiles, slab) * (cycles(first, slab, width, splits, card) + finishing);
      if (cost < least) least = cost, best = {size, splits, uint32_t(slab)};
    }
  };
  for (const int width : first.kernel.widths) consider(width, width);
  if (!best.slab_tiles) consider(kFewestTileTokens, first.kernel.widths[0]);
  require_workspace(best.slab_tiles > 0);
  return best;
}

MatmulLaunch plan_matmul(const Part& part, const TokenTiles& tiles, uint32_t splits,
                         const Card& card) {
  const auto& [product, kernel] = part;
  const Stack &up = product.up, &gate = product.gate;
  MatmulPass pass{.tiles = tiles, .shared = lay_out(part, tiles.size, card), .product = product};
  pass.stages = stages(part);
  pass.split_stages = ceil_div(pass.stages, splits);
  pass.splits = ceil_div(pass.stages, pass.split_stages);
  pass.panels.per_tile = pass.stages * kernel.stage_panels;
  pass.matrix_rows = up.rows;
  pass.tile_rows = tile_rows(part);

  pass.cluster = kernel.warpgroups && tiles.size > 32 && pass.matrix_rows > pass.tile_rows ? 2 : 1;
  const uint32_t row_tiles = ceil_div(pass.matrix_rows, pass.tile_rows * pass.cluster);
  const uint64_t tile_bytes = uint64_t{pass.panels.per_tile} * tiles.size * kPanelBytes;
  pass.band = std::clamp<uint64_t>(kBandBytes / tile_bytes, 2, 16);
  pass.last_band = (tiles.count - 1) % pass.band.count + 1;
  pass.band_items = pass.band.count * row_tiles;
  pass.items = tiles.count * row_tiles * pass.splits.count;

  const RingShape& weights = pass.shared.weights;
  pass.stages_in_flight = std::min(weights.slots, ceil_div(kBytesInFlight, weights.slot_bytes));
  pass.read_once = tiles.per_matrix.count == 1;
  pass.bulk_copies = card.path == Path::kHopper;
  pass.box_copies = pass.bulk_copies && fits_boxes(up);
  // In place, a warp's rows must lie together, so the gate's come between up's.
  pass.box_rows = kernel.in_place && gate.data ? 8 : kTileRows / 2;
  for (int i = 0; i < 2 && pass.box_copies; ++i) {
    pass.boxes[i] =
        boxes_of(i && gate.data ? gate : up, pass.shared.row_pitch, pass.box_rows, kernel.in_place);
  }

  const uint32_t clusters = std::min(pass.items, card.multiprocessors / pass.cluster);
  return {pass,
          {.grid = dim3(clusters * pass.cluster),
           .threads = kernel.threads,
           .shared_bytes = int(pass.shared.bytes),
           .early = card.path == Path::kHopper,
           .cluster = pass.cluster}};
}

}  // namespace jaxggml::cuda
