#include "cuda/matmul/plan.h"

#include <algorithm>
#include <numeric>

int g_tune[16];
char g_plan[200];

namespace jaxggml::cuda {
namespace {

// In cycles of one multiprocessor.
struct Costs {
  double product;      // Of one token with one panel's worth of a tile's weights.
  double decoding;     // Of one panel's worth of weights; hidden if the product takes longer.
  double item;         // Of starting and ending an item,
  double item_token;   // and more for each of its tokens.
  double finish;       // Of the finish kernel,
  double partial_sum;  // and more for each sum that it reads.
};

constexpr Costs kWgmma = {4, 300, 1500, 14, 2500, 0.005};
constexpr Costs kMma = {9, 300, 1500, 14, 4000, 0.005};

int row_tiles(const Product& product, bool gate_in_tile) {
  return ceil_div(product.up.rows, gate_in_tile ? kTileRows / 2 : kTileRows);
}

int stages_of(const Product& product, const MatmulKernel& kernel) {
  return ceil_div(product.up.columns, kernel.stage_values);
}

// Covers a row's part of a stage wherever that starts.
int row_chunks(const Product& product, const MatmulKernel& kernel) {
  const int alignment = std::gcd(std::gcd(16, product.up.row_bytes), kernel.stage_bytes);
  return ceil_div(kernel.stage_bytes + 16 - alignment, 16);
}

// Lays out shared memory, and returns its size. More than the card has means that it does not fit.
int lay_out(MatmulPass& pass, int tile_tokens, const MatmulKernel& kernel, const Card& card) {
  pass.row_chunks = row_chunks(pass.product, kernel);
  pass.row_pitch = 16 * (pass.row_chunks | 1);  // An odd count keeps rows on different banks.
  // Decoding may read a word past the last row.
  const int weight_slot = kTileRows * pass.row_pitch + 128;
  const int panel_slot = kernel.slot_panels * tile_tokens * kPanelBytes;
  const int team_sums = (kernel.teams - 1) * kTileRows * kernel.most_tokens * sizeof(float);
  const int rest = kernel.grid_bytes + team_sums + 2 * 16 * kMostSlots;

  // Weights come from farther away than panels, so they get more stages of lead.
  int weight_slots = 1, panel_slots = 2;
  const auto bytes = [&] { return weight_slots * weight_slot + panel_slots * panel_slot + rest; };
  const auto grow = [&](int& slots, int wanted, int slot_bytes) {
    while (slots < wanted && bytes() + slot_bytes <= card.shared_bytes) ++slots;
  };
  const bool whole_stages = kernel.slot_panels == kernel.stage_panels;
  grow(weight_slots, 2, weight_slot);
  grow(panel_slots, g_tune[3] ? g_tune[3] : whole_stages ? 3 : 4, panel_slot);
  grow(weight_slots, g_tune[2] ? g_tune[2] : 4, weight_slot);
  if (!g_tune[3]) grow(panel_slots, kMostSlots, panel_slot);

  pass.panel_ring = {0, uint32_t(panel_slot), uint32_t(panel_slots)};
  pass.weight_ring = {uint32_t(panel_slots * panel_slot), uint32_t(weight_slot),
                      uint32_t(weight_slots)};
  pass.grid_offset = pass.weight_ring.offset + weight_slots * weight_slot;
  pass.team_sums_offset = pass.grid_offset + kernel.grid_bytes;
  pass.barriers_offset = pass.team_sums_offset + team_sums;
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
  const bool narrow = kernel.slot_panels == kernel.stage_panels;

  Tiling best{};
  double least = INFINITY;
  const int64_t largest =
      std::min<int64_t>(kernel.most_tokens, round_up<int64_t>(tokens, kernel.token_multiple));
  for (int size = largest; size > 0; size -= kernel.token_multiple) {
    if (!fits(product, size, kernels, card)) continue;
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
      const double item = panels * std::max(costs.product * width, costs.decoding) + costs.item +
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

MatmulLaunch plan_matmul(const Product& product, const TokenTiles& tiles, int splits,
                         const MatmulKernel& kernel, const Card& card) {
  MatmulPass pass{.product = product, .tiles = tiles};
  pass.stages = stages_of(product, kernel);
  pass.split_stages = ceil_div<int>(pass.stages, splits);
  pass.splits = ceil_div(pass.stages, pass.split_stages);
  pass.panels.per_tile = pass.stages * kernel.stage_panels;

  pass.cluster = card.has_wgmma && g_tune[4] ? 2 : 1;
  pass.row_tiles = ceil_div<int>(row_tiles(product, product.gate.data), pass.cluster);
  pass.items = tiles.count * pass.row_tiles * pass.splits;

  const Stack& up = product.up;
  const bool boxes_fit = up.row_bytes % 16 == 0 && int64_t{up.count} * up.rows < INT32_MAX - 256;
  pass.bulk_copies = card.path == Path::kHopper;
  pass.weight_copies = pass.bulk_copies && boxes_fit && !g_tune[5] ? WeightCopies::kByBoxes : WeightCopies::kByThreads;
  pass.read_once = (tiles.per_matrix == 1) != g_tune[6];
  pass.debug = g_tune[8];

  const int shared_bytes = lay_out(pass, tiles.size, kernel, card);
  const uint32_t clusters = std::min(pass.items, card.multiprocessors / pass.cluster);
  snprintf(g_plan, 200, "T%d s%d w%d p%d i%d", tiles.size, pass.splits, pass.weight_ring.slots, pass.panel_ring.slots, pass.items);
  return {pass,
          {.grid = dim3(clusters * pass.cluster),
           .threads = 32 * (kernel.teams * kTeamWarps + kLoaderWarps),
           .shared_bytes = shared_bytes,
           .early = pass.bulk_copies && !g_tune[9],
           .cluster = pass.cluster}};
}

}  // namespace jaxggml::cuda
