#include "cuda/matmul/thin_plan.h"

#include <algorithm>

#include "cuda/matmul/copies.h"

namespace jaxggml::cuda {
namespace {

// These two are for one multiprocessor, and measured on an H100.
// The weights that this kernel decodes in the time that the tiled one takes to start and finish.
constexpr double kSpareValues = 200'000;
// Past what hides memory's latency, more on their way only make the first units arrive later.
constexpr uint32_t kBytesInFlight = 84'000;

constexpr int64_t kMostTokenTiles = 8;

}  // namespace

bool suits_thin(const Product& product, const Card& card) {
  // Each tile of tokens decodes the weights again, which only small products can afford.
  const Stack& up = product.up;
  const double values = double(up.count) * up.rows * up.columns * (product.gate.data ? 2 : 1);
  const int64_t tiles = ceil_div<int64_t>(product.jobs / up.count, kThinTokens);
  return up.columns % 8 == 0 && tiles <= kMostTokenTiles &&
         (tiles - 1) * values <= kSpareValues * card.multiprocessors;
}

ThinLaunch plan_thin(const Product& product, const TokenTiles& tiles, const ThinKernel& kernel,
                     const Card& card) {
  const Stack& up = product.up;
  ThinPass pass{.tiles = tiles, .gated = product.gate.data != nullptr, .product = product};
  pass.row_chunks = row_chunks(up, kernel.step_bytes);
  pass.row_pitch = row_pitch(pass.row_chunks);
  pass.slot_bytes = kUnitRows * pass.row_pitch + kSlotGapBytes;
  pass.box_copies = card.path == Path::kHopper && fits_boxes(up);
  for (uint32_t i = 0; i <= pass.gated && pass.box_copies; ++i) {
    pass.boxes[i] = boxes_of(i ? product.gate : up, pass.row_pitch, kUnitRows);
  }

  // A long row is split evenly among thread blocks, and short rows give a block several crews.
  const uint32_t fixed_bytes = kThinBarrierBytes + kernel.grid_bytes;
  const uint32_t room = card.shared_bytes - fixed_bytes;
  const uint32_t most_warps =
      std::min<uint32_t>(kThinMostWarps, room / (kThinScratchBytes + 2 * pass.slot_bytes));
  pass.steps = ceil_div(up.columns, kernel.step_values);
  pass.crew_warps = ceil_div(pass.steps, ceil_div(pass.steps, most_warps));
  pass.splits = ceil_div(pass.steps, pass.crew_warps.count);
  pass.row_groups = ceil_div(up.rows, kUnitRows);
  const uint32_t blocks = tiles.count * pass.splits.count;
  const uint32_t slices = std::clamp(card.multiprocessors / blocks, 1u, pass.row_groups);
  pass.crews = std::min(most_warps / pass.crew_warps.count, ceil_div(pass.row_groups, slices));

  const uint32_t warps = pass.crews * pass.crew_warps.count, round_bytes = warps * pass.slot_bytes;
  pass.slots_offset = fixed_bytes + warps * kThinScratchBytes;
  const uint32_t affordable = std::min(kBytesInFlight, card.shared_bytes - pass.slots_offset);
  pass.slots = std::clamp<uint32_t>(affordable / round_bytes, 2, kThinMostSlots);
  return {pass,
          {.grid = dim3(blocks, slices),
           .threads = int(32 * warps),
           .shared_bytes = int(pass.slots_offset + pass.slots * round_bytes)}};
}

}  // namespace jaxggml::cuda
