#include "cuda/matmul/plan.h"

#include <algorithm>
#include <numeric>

int g_tune[16]; long long* g_stamps;
char g_plan[200];

namespace jaxggml::cuda {
namespace {

// In cycles of one multiprocessor.
struct Costs {
  double product;      // Of one token with one panel's worth of a tile's weights.
  double decoding;     // Of one panel's worth of weights, as far as the product does not hide it.
  double item;         // Of starting and ending an item,
  double item_token;   // and more for each of its tokens.
  double finish;       // Of the finish kernel,
  double partial_sum;  // and more for each sum that it reads.
};

// What a multiprocessor of the thin kernel decodes in the time that the others take to start and end.
constexpr double kThinSpareValues = 200'000;

// The panels that can stay in the L2 while the weights pass by.
constexpr uint64_t kBandBytes = 16 << 20;

constexpr Costs kWgmma = {3.3, 210, 2000, 12, 2500, 0.005};
constexpr Costs kMma = {9, 300, 2000, 12, 4000, 0.005};

int row_tiles(const Product& product, bool gate_in_tile) {
  return ceil_div(product.up.rows, gate_in_tile ? kTileRows / 2 : kTileRows);
}

int stages_of(const Product& product, const MatmulKernel& kernel) {
  return ceil_div(product.up.columns, kernel.stage_values);
}

// Covers a row's part of a stage wherever that starts.
int row_chunks(const Stack& stack, int part_bytes) {
  const int alignment = std::gcd(std::gcd(16, stack.row_bytes), part_bytes);
  return ceil_div(part_bytes + 16 - alignment, 16);
}

// Lays out shared memory, and returns its size. More than the card has means that it does not fit.
int lay_out(MatmulPass& pass, int tile_tokens, const MatmulKernel& kernel, const Card& card) {
  pass.row_chunks = row_chunks(pass.product.up, kernel.stage_bytes);
  // An odd count keeps rows on different banks. After a slot comes a gap that decoding may read into.
  pass.row_pitch = kernel.in_place ? kPanelBytes : 16 * (pass.row_chunks.count | 1);
  const int weight_slot = kTileRows * pass.row_pitch + (kernel.in_place ? 0 : 128);
  const int panel_slot = kernel.slot_panels * tile_tokens * kPanelBytes;
  const int rest = kernel.grid_bytes + kernel.scratch_bytes + 3 * 16 * kMostSlots;

  // Weights come from farther away than panels, so they get more stages of lead.
  int weight_slots = 1, panel_slots = 2;
  const auto bytes = [&] { return weight_slots * weight_slot + panel_slots * panel_slot + rest; };
  const auto grow = [&](int& slots, int wanted, int slot_bytes) {
    while (slots < wanted && bytes() + slot_bytes <= card.shared_bytes) ++slots;
  };
  const auto grow_panels = [&](int wanted) { grow(panel_slots, wanted, panel_slot); };
  const bool whole_stages = kernel.slot_panels > 1;
  grow(weight_slots, 2, weight_slot);
  grow_panels(g_tune[3] ? g_tune[3] : whole_stages ? 3 : 4);
  grow(weight_slots, g_tune[2] ? g_tune[2] : kernel.in_place ? 6 : 4, weight_slot);
  if (!g_tune[3]) grow_panels(kMostSlots);

  pass.panel_ring = {0, uint32_t(panel_slot), uint32_t(panel_slots)};
  pass.weight_ring = {uint32_t(panel_slots * panel_slot), uint32_t(weight_slot),
                      uint32_t(weight_slots)};
  pass.grid_offset = pass.weight_ring.offset + weight_slots * weight_slot;
  pass.scratch_offset = pass.grid_offset + kernel.grid_bytes;
  pass.barriers_offset = pass.scratch_offset + kernel.scratch_bytes;
  return bytes();
}

bool fits(Product product, int tile_tokens, std::span<const MatmulKernel> kernels,
          const Card& card) {
  for (const MatmulKernel& kernel : kernels) {
    MatmulPass pass{.product = product};
    if (lay_out(pass, tile_tokens, kernel, card) > card.shared_bytes) return false;
    product.up = product.gate;
  }
  return true;
}

}  // namespace

Tiling choose_tiling(const Product& product, std::span<const MatmulKernel> kernels,
                     size_t workspace_bytes, const Card& card) {
  const Costs& costs = card.has_wgmma ? kWgmma : kMma;
  const MatmulKernel& kernel = kernels[0];
  const bool gated = product.gate.data, mixed = kernels.size() > 1;
  const int64_t tokens = product.jobs / product.up.count, stages = stages_of(product, kernel);
  const bool narrow = kernel.most_tokens <= 32;

  const int multiple = narrow ? 8 : 32;

  Tiling best{};
  double least = INFINITY;
  const int64_t largest =
      tokens > 192 && !narrow ? kernel.most_tokens : std::min<int64_t>(kernel.most_tokens, round_up<int64_t>(tokens, multiple));
  for (int size = largest; size > 0; size -= multiple) {
    if (!fits(product, size, kernels, card)) continue;
    if (size == 224) continue;
    if (g_tune[0] && size != g_tune[0]) continue;
    const int64_t tiles = product.up.count * ceil_div<int64_t>(tokens, size);
    // Narrow tiles all cost the same, so that a token's bits do not depend on its batch.
    const int width = narrow ? kernel.most_tokens / 2 : size;
    for (int splits = 1; splits <= std::min<int64_t>(stages, kMostSplits); ++splits) {
      if (g_tune[1] && splits != g_tune[1]) continue;
      const int64_t token_sums = splits > 1 || mixed ? splits * (1ll + gated) * product.up.rows : 0;
      const size_t tile_bytes =
          size * (panel_bytes_per_token(product.up.columns) + (token_sums + 1) * sizeof(float));
      const int64_t slab = std::min<int64_t>(tiles, workspace_bytes / tile_bytes);
      if (slab == 0) break;

      const double panels = ceil_div<int64_t>(stages, splits) * kernel.stage_panels;
      const double item = panels * (costs.product * width + (kernel.in_place ? costs.decoding / 2 : costs.decoding)) + costs.item +
                          costs.item_token * width;
      const int64_t items = slab * splits * row_tiles(product, gated && !mixed);
      double cost = ceil_div<int64_t>(items, card.multiprocessors) * item + costs.finish;
      if (token_sums) cost += costs.finish + costs.partial_sum * token_sums * slab * width;
      cost *= ceil_div(tiles, slab);
      if (cost < least) least = cost, best = {size, splits, static_cast<int>(slab)};
    }
    if (narrow && best.slab_tiles) break;
  }
  require_workspace(best.slab_tiles > 0);
  return best;
}

bool fits_boxes(const Stack& stack) {
  return stack.row_bytes % 16 == 0 && int64_t{stack.count} * stack.rows < INT32_MAX - 2 * kTileRows;
}

bool suits_thin(const Product& product, const Card& card) {
  // Past one tile of tokens it decodes the weights again, which only small products can afford.
  const Stack& up = product.up;
  const double values = double(up.count) * up.rows * up.columns * (product.gate.data ? 2 : 1);
  const int64_t repeats = (product.jobs / up.count - 1) / kThinTokens;
  return up.columns % 8 == 0 && repeats * values <= kThinSpareValues * card.multiprocessors &&
         repeats < 8;
}

ThinLaunch plan_thin(const Product& product, const TokenTiles& tiles, const ThinKernel& kernel, const Card& card) {
  const Stack& up = product.up;
  ThinPass pass{.tiles = tiles, .gated = product.gate.data != nullptr, .product = product};
  pass.box_copies = card.path == Path::kHopper && fits_boxes(up) && !g_tune[5];
  pass.row_chunks = row_chunks(up, kernel.step_bytes);
  pass.row_pitch = 16 * (pass.row_chunks | 1);
  pass.slot_bytes = kUnitRows * pass.row_pitch + 128;
  const uint32_t fixed_bytes = kThinBarrierBytes + kernel.grid_bytes, room = card.shared_bytes - fixed_bytes;
  const uint32_t most_warps = std::min<uint32_t>(kThinMostWarps, room / (kThinScratchBytes + 2 * pass.slot_bytes));

  pass.steps = ceil_div(up.columns, kernel.step_values);
  pass.crew_warps = ceil_div(pass.steps, ceil_div(pass.steps, most_warps));
  pass.splits = ceil_div(pass.steps, pass.crew_warps.count);
  pass.row_groups = ceil_div(up.rows, kUnitRows);

  const uint32_t blocks = tiles.count * pass.splits.count;
  const uint32_t slices = std::clamp(card.multiprocessors / blocks, 1u, pass.row_groups);
  pass.crews = std::min(most_warps / pass.crew_warps.count, ceil_div(pass.row_groups, slices));
  const int warps = pass.crews * pass.crew_warps.count;
  pass.slots_offset = fixed_bytes + warps * kThinScratchBytes;
  const uint32_t wanted = g_tune[2] ? g_tune[2] : std::max(2u, 16 * 5200 / warps / pass.slot_bytes);
  pass.slots = std::min({wanted, (card.shared_bytes - pass.slots_offset) / warps / pass.slot_bytes, uint32_t{kThinMostSlots}});
  snprintf(g_plan, 200, "thin %dx%d w%dx%d s%d", blocks, slices, pass.crews, pass.crew_warps.count, pass.slots);
  return {pass, {dim3(blocks, slices), 32 * warps, int(pass.slots_offset + warps * pass.slots * pass.slot_bytes)}};
}

MatmulLaunch plan_matmul(const Product& product, const TokenTiles& tiles, int splits,
                         const MatmulKernel& kernel, const Card& card) {
  const Stack& up = product.up;
  MatmulPass pass{.tiles = tiles, .product = product};
  pass.stages = stages_of(product, kernel);
  pass.split_stages = ceil_div<int>(pass.stages, splits);
  pass.splits = ceil_div(pass.stages, pass.split_stages);
  pass.panels.per_tile = pass.stages * kernel.stage_panels;
  pass.matrix_rows = up.rows;
  pass.tile_rows = product.gate.data ? kTileRows / 2 : kTileRows;

  pass.cluster = card.has_wgmma && kernel.most_tokens > 32 && up.rows > kTileRows && (kernel.interleaved || kernel.in_place) ? 2 : 1;
  const uint32_t row_tiles = ceil_div(pass.matrix_rows, pass.tile_rows * pass.cluster);
  pass.band = g_tune[13] ? g_tune[13] : std::clamp<uint64_t>(kBandBytes / (uint64_t{pass.panels.per_tile} * tiles.size * kPanelBytes), 2, 16);
  pass.band_items = pass.band.count * row_tiles;
  pass.last_band = (tiles.count - 1) % pass.band.count + 1;
  pass.items = tiles.count * row_tiles * pass.splits.count;
  const uint32_t clusters = std::min(pass.items, card.multiprocessors / pass.cluster);

  pass.bulk_copies = card.path == Path::kHopper;
  pass.box_copies = pass.bulk_copies && fits_boxes(up) && !g_tune[5];
  pass.read_once = (tiles.per_matrix.count == 1) != g_tune[6];
  pass.debug = g_tune[8]; pass.stamps = g_stamps;

  pass.box_rows = kernel.in_place && product.gate.data ? 8 : kTileRows / 2;
  const int shared_bytes = lay_out(pass, tiles.size, kernel, card);
  pass.stages_in_flight = std::min<int>(pass.weight_ring.slots, g_tune[12] ? g_tune[12] : ceil_div<int>(66'000, pass.weight_ring.slot_bytes));
  snprintf(g_plan, 200, "%sT%d s%d w%d p%d i%d", "", tiles.size, pass.splits.count, pass.weight_ring.slots, pass.panel_ring.slots, pass.items);
  return {pass,
          {.grid = dim3(clusters * pass.cluster),
           .threads = 32 * (kernel.teams * kTeamWarps + kLoaderWarps),
           .shared_bytes = shared_bytes,
           .early = pass.bulk_copies && !g_tune[9],
           .cluster = pass.cluster}};
}

}  // namespace jaxggml::cuda
