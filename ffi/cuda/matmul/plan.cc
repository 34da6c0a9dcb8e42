#include "cuda/matmul/plan.h"

#include <algorithm>
#include <cmath>

#include "cuda/matmul/copies.h"

namespace jaxggml::cuda {
namespace {

// In cycles of one multiprocessor, all measured on an H100.
struct Costs {
  double panel;        // Of one panel, as far as the tensor cores do not hide it,
  double panel_token;  // and more for each of its tokens.
};
constexpr Costs kMma = {.panel = 200, .panel_token = 11};
constexpr Costs kMmaInThreadGroups = {.panel = 260, .panel_token = 5};
constexpr Costs kWgmma = {.panel = 280, .panel_token = 3.3};
constexpr Costs kWgmmaInPlace = {.panel = 105, .panel_token = 3.3};
constexpr double kItemCycles = 2000, kItemTokenCycles = 12;
// With ids, panels mostly come from memory, and narrow tiles can outrun a ring of few wide slots.
constexpr double kPanelLatency = 2400;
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

double item_cycles(const Part& part, int width, uint32_t splits, uint32_t panel_slots) {
  const MatmulKernel& kernel = part.kernel;
  const Costs& costs = kernel.in_place            ? kWgmmaInPlace
                       : kernel.warpgroups        ? kWgmma
                       : kernel.thread_groups > 1 ? kMmaInThreadGroups
                                                  : kMma;
  const double panels = ceil_div(stages(part), splits) * kernel.stage_panels;
  const double wait = kPanelLatency / ((panel_slots - 1) * kernel.slot_panels);
  const double panel =
      std::max(costs.panel + costs.panel_token * width, part.product.ids ? wait : 0);
  return panels * panel + kItemCycles + kItemTokenCycles * width;
}

// Of one launch.
double cycles(const Part& part, const TokenTiles& tiles, uint32_t splits, const Card& card) {
  const double items = splits * ceil_div<int64_t>(part.product.up.rows, tile_rows(part));
  const uint32_t slots = lay_out(part, tiles.size, card).panels.slots;
  const auto item = [&](int i) { return item_cycles(part, part.kernel.widths[i], splits, slots); };
  if (!part.product.ids) {
    return kLaunchCycles +
           std::ceil(tiles.count * items / card.multiprocessors) * item(tiles.widest);
  }
  // Each width adds to the cost of the tiles that the one before cannot hold.
  const double all = likely_tiles(part.product, tiles.size);
  double sum = all * item(0);
  for (uint32_t i = 1; i <= tiles.widest; ++i) {
    sum +=
        likely_tiles(part.product, tiles.size, part.kernel.widths[i - 1]) * (item(i) - item(i - 1));
  }
  // The count of tiles varies, and on average the last wave is half empty.
  return kLaunchCycles + sum / all * std::max(1.0, all * items / card.multiprocessors + 0.5);
}

}  // namespace

Tiling choose_tiling(std::span<const Part> parts, size_t workspace_bytes, const Card& card,
                     uint32_t tile_tokens) {
  const Part& first = parts[0];
  const Stack& up = first.product.up;
  const bool mixed = parts.size() > 1, gated = mixed || first.product.gate.data;
  Tiling best;

  const auto consider = [&](uint32_t size) {
    for (const Part& part : parts) {
      if (lay_out(part, size, card).bytes > uint32_t(card.shared_bytes)) return;
    }
    const TokenTiles all = tiles_of(first.product, size, first.kernel.widths);
    for (uint32_t splits = 1; splits <= std::min<uint32_t>(stages(first), kMostSplits); ++splits) {
      const int64_t token_sums = splits > 1 || mixed ? int64_t{splits} * (1 + gated) * up.rows : 0;
      const size_t room =
          workspace_bytes / (panel_bytes_per_token(up.columns) + (1 + token_sums) * sizeof(float));
      const TokenTiles slab =
          first.product.ids ? all : all.part(0, std::min<size_t>(all.count, room / size));
      if (slab.count == 0 || slab.slots > room) return;
      const double finishing =
          token_sums ? kLaunchCycles + kPartialSumCycles * token_sums * slab.slots : 0;
      const double cost =
          ceil_div(all.count, slab.count) * (cycles(first, slab, splits, card) + finishing);
      // Of sizes that cost about the same, the largest suffers least from uneven routing. But the
      // narrow kernel's panels come out of the room for its weights.
      const bool larger = first.product.ids && size > best.tile_tokens;
      const double slack = !larger ? 1 : size > kMostNarrowTokens ? 1.01 : 0.99;
      if (cost < slack * best.cycles) best = {size, splits, slab.count, cost};
    }
  };
  if (tile_tokens) return consider(tile_tokens), best;
  for (const int width : first.kernel.widths) consider(width);
  if (!best.slab_tiles) consider(kFewestTileTokens);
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
  pass.panels = {.per_tile = pass.stages * kernel.stage_panels,
                 .fragment_values = uint32_t(kernel.fragment_values),
                 .interleaved = kernel.warpgroups && !kernel.in_place};
  pass.matrix_rows = up.rows;
  pass.tile_rows = tile_rows(part);

  // With an odd count of row tiles, half of the last pair idles. Only FP8 gains enough for that.
  const uint32_t unpaired = ceil_div(pass.matrix_rows, pass.tile_rows);
  const bool pairs_pay = unpaired % 2 == 0 || unpaired > (kernel.in_place ? 1 : 64);
  pass.cluster = kernel.warpgroups && tiles.size > 32 && pairs_pay ? 2 : 1;
  const uint32_t row_tiles = ceil_div(unpaired, pass.cluster);
  const uint64_t tile_bytes = uint64_t{pass.panels.per_tile} * tiles.size * kPanelBytes;
  pass.band = std::min(tiles.count, uint32_t(std::clamp<uint64_t>(kBandBytes / tile_bytes, 2, 16)));
  pass.band_items = pass.band.count * row_tiles;
  pass.token_tile_items = row_tiles * pass.splits.count;

  const RingShape& weights = pass.shared.weights;
  pass.stages_in_flight = std::min(weights.slots, ceil_div(kBytesInFlight, weights.slot_bytes));
  pass.read_once = product.jobs <= uint64_t{tiles.size} * up.count;
  pass.bulk_copies = card.path == Path::kHopper;
  pass.box_copies = pass.bulk_copies && fits_boxes(up);
  // In place, a warp's rows must lie together, so the gate's come between up's.
  pass.box_rows = kernel.in_place && gate.data ? 8 : kTileRows / 2;
  for (int i = 0; i < 2 && pass.box_copies; ++i) {
    pass.boxes[i] =
        boxes_of(i && gate.data ? gate : up, pass.shared.row_pitch, pass.box_rows, kernel.in_place);
  }

  const uint32_t clusters = std::min<uint64_t>(uint64_t{tiles.count} * pass.token_tile_items,
                                               card.multiprocessors / pass.cluster);
  return {pass,
          {.grid = dim3(clusters * pass.cluster),
           .threads = kernel.threads,
           .shared_bytes = int(pass.shared.bytes),
           .early = card.path == Path::kHopper,
           .cluster = pass.cluster}};
}

}  // namespace jaxggml::cuda
