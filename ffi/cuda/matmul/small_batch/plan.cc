#include "cuda/matmul/small_batch/plan.h"

#include <algorithm>
#include <vector>

#include "cuda/format_sizes.h"
#include "cuda/matmul/copies.h"
#include "cuda/matmul/finish.h"
#include "cuda/matmul/small_batch/pass.h"
#include "cuda/tensor_map.h"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kNarrow = kSmallBatchWidths[0], kWide = kSmallBatchWidths[1];

// The weights that a multiprocessor decodes in the time that the tiled kernel takes to start and
// finish. Measured on an H200.
constexpr double kSpareValues = 120'000;

constexpr int64_t kMostTokenTiles = 4;
constexpr int kMostGrouped = 1024;  // Jobs or experts, for a thread block to group on its own.
constexpr double kMostTilesPerExpert = 1.1;  // On average, over those in use.

// A unit takes as long as this many bytes would, however few it has. Measured on an H200.
constexpr double kLeastUnitBytes = 9000;

bool holds_experts(const Product& product, uint32_t width) {
  return likely_tiles(product, width) <= kMostTilesPerExpert * likely_tiles(product, INT32_MAX);
}

uint32_t width_for(const Product& product) {
  const bool is_narrow =
      product.ids ? holds_experts(product, kNarrow) : product.set_size.count <= kNarrow;
  return is_narrow ? kNarrow : kWide;
}

uint32_t split_columns(const Stack& stack) {
  const FormatSizes format = sizes_of(stack.type);
  return format.is_blocked() ? kSplitSpans * kSpanValues : kFloatSplitBytes / format.bytes;
}

uint32_t splits_of(const Stack& stack) {
  return ceil_div<uint32_t>(stack.columns, split_columns(stack));
}

// In floats, rounded up so that what follows stays aligned.
uint64_t sums_size(const Stack& stack, uint32_t jobs) {
  return round_up<uint64_t>(uint64_t{splits_of(stack)} * jobs * stack.rows, 4);
}

SmallBatchCopies copies_for(const Stack& stack, const Card& card) {
  if (card.path != Path::kHopper) return SmallBatchCopies::kChunks;
  if (fits_boxes(stack)) return SmallBatchCopies::kBoxes;
  // Units must be whole and aligned, and a lane's columns all inside the row or all past it.
  const bool whole =
      splits_of(stack) == 1 && stack.rows % kUnitRows == 0 && stack.spanned_rows() < INT32_MAX;
  return whole && stack.columns % kSpanValues == 0 ? SmallBatchCopies::kRange
                                                   : SmallBatchCopies::kChunks;
}

// All but its thread blocks.
SmallBatchPart part_for(const Stack& stack, float* sums, float* squares, const Card& card) {
  const FormatSizes format = sizes_of(stack.type);
  SmallBatchPart part{.task_units = ceil_div<uint32_t>(stack.rows, kUnitRows),
                      .splits = splits_of(stack),
                      .split_columns = split_columns(stack),
                      .copies = copies_for(stack, card),
                      .stack = stack,
                      .sums = sums,
                      .squares = squares};
  part.split_bytes = part.split_columns / format.values * format.bytes;
  part.row_chunks = row_chunks(stack, part.split_bytes);
  // Eight lanes, of two rows, load at a time. If a span is an odd count of chunks, the second row's
  // lanes already fall on the banks that the first one's leave free.
  part.row_pitch = part.row_chunks % 8 == 4 ? 16 * part.row_chunks : row_pitch(part.row_chunks);
  if (part.copies == SmallBatchCopies::kRange) part.row_pitch = stack.row_bytes;
  if (part.copies == SmallBatchCopies::kBoxes) {
    const BoxAxis axes[] = {{uint64_t(stack.row_bytes), part.row_pitch},
                            {uint64_t(stack.spanned_rows()), kUnitRows}};
    part.boxes = tensor_map<uint64_t>(stack.data, axes, CU_TENSOR_MAP_L2_PROMOTION_NONE);
  }
  return part;
}

// Divides the multiprocessors among the parts, and gives the count of thread blocks.
uint32_t share_out(SmallBatchPass& pass, size_t count, const Card& card) {
  const std::span parts(pass.parts, count);
  // With ids, the count of tiles is unknown, but it is the same for all parts.
  const auto time_of = [](const SmallBatchPart& part) {
    const double units = double(part.splits.count) * part.task_units.count;
    return units * std::max<double>(kUnitRows * part.split_bytes, kLeastUnitBytes) /
           part.blocks.count;
  };
  uint32_t blocks = count;
  for (; blocks < uint32_t(card.multiprocessors); ++blocks) {
    FastDivisor& slowest = std::ranges::max_element(parts, {}, time_of)->blocks;
    slowest = slowest.count + 1;
  }
  std::ranges::fill(pass.first_blocks, UINT32_MAX);
  for (uint32_t i = 0, first = 0; i < count; first += parts[i++].blocks.count)
    pass.first_blocks[i] = first;
  return blocks;
}

// Lays out shared memory, with as many warps as have room.
LaunchShape lay_out(SmallBatchPass& pass, const Card& card) {
  const uint32_t width = pass.tiles.size, table_bytes = expert_table_bytes(pass.product, width);
  uint32_t grid_bytes = 0;
  for (SmallBatchPart& part : pass.parts) {
    part.codebook = shared_codebook(sizes_of(part.stack.type), small_batch_grid_offset(width), 0);
    grid_bytes = std::max(grid_bytes, part.codebook.bytes);
    pass.slot_bytes = std::max(pass.slot_bytes,
                               round_up<uint32_t>(kUnitRows * part.row_pitch + kSlotGapBytes, 128));
  }
  pass.slots_offset = small_batch_grid_offset(width) + grid_bytes;
  const uint32_t room = card.shared_bytes - pass.slots_offset - table_bytes;
  const uint32_t warps = std::min<uint32_t>(kSmallBatchMostWarps, room / pass.slot_bytes);
  pass.warps = warps, pass.tables_offset = pass.slots_offset + warps * pass.slot_bytes;
  return {.threads = int(32 * warps), .shared_bytes = int(pass.tables_offset + table_bytes)};
}

}  // namespace

bool suits_small_batch(const Product& product, const Card& card) {
  const Stack &up = product.up, &gate = product.gate;
  // Floats load as vectors, from rows that are aligned.
  if (up.columns % 8 || (up.columns % 16 && (up.row_bytes % 16 || gate.row_bytes % 16)))
    return false;
  if (product.ids) {
    return product.jobs <= kMostGrouped && up.count <= kMostGrouped &&
           holds_experts(product, kWide);
  }
  // Each tile of tokens decodes the weights again, which only small products can afford.
  const double values = double(up.count) * up.rows * up.columns * (gate.data ? 2 : 1);
  const int64_t tiles = ceil_div(product.set_size.count, kWide);
  return tiles <= kMostTokenTiles &&
         (tiles - 1) * values <= kSpareValues * double(card.multiprocessors);
}

size_t small_batch_workspace(const Product& product) {
  const uint64_t squares = uint64_t{splits_of(product.up)} * product.jobs;
  return sizeof(float) *
         (sums_size(product.up, product.jobs) + sums_size(product.gate, product.jobs) + squares);
}

size_t small_batch_workspace(const ProductSize& size) {
  if (size.jobs > (size.used ? kMostGrouped : kMostTokenTiles * kWide * size.matrices)) return 0;
  const Stack up{.type = size.type, .rows = int32_t(size.rows), .columns = int32_t(size.columns)};
  Stack gate = up;
  gate.type = size.gate_type.value_or(size.type), gate.rows *= size.gate_type.has_value();
  return small_batch_workspace({.up = up, .gate = gate, .jobs = uint32_t(size.jobs)});
}

void run_small_batch(std::span<const Product> products, std::span<const Workspace> workspaces,
                     const Card& card, const Queue& queue) {
  const Product& first = products[0];
  const uint32_t width = width_for(first), jobs = first.jobs;
  SmallBatchPass pass{
      .start = queue.start, .tiles = tiles_of(first, width, kSmallBatchWidths), .product = first};
  std::vector<Finishing> finishings;
  size_t parts = 0;
  for (size_t i = 0; i < products.size(); ++i) {
    const Product& product = products[i];
    require_workspace(workspaces[i].bytes >= small_batch_workspace(product));
    float* const of_up = reinterpret_cast<float*>(workspaces[i].data);
    float* const of_gate = of_up + sums_size(product.up, jobs);
    float* const squares =
        product.norm.gain.data ? of_gate + sums_size(product.gate, jobs) : nullptr;
    const uint64_t split_floats = uint64_t{jobs} * product.up.rows;
    finishings.push_back({product,
                          {.slots = jobs},
                          /*by_job=*/true,
                          {{of_up, splits_of(product.up), split_floats}},
                          squares});
    pass.parts[parts++] = part_for(product.up, of_up, squares, card);
    if (!product.gate.data) continue;
    finishings.back().sums[1] = {of_gate, splits_of(product.gate), split_floats};
    pass.parts[parts++] = part_for(product.gate, of_gate, nullptr, card);
  }

  LaunchShape shape = lay_out(pass, card);
  shape.grid = share_out(pass, parts, card), shape.early = queue.early();
  const void* kernel =
      width == kNarrow ? small_batch_kernel<kNarrow>() : small_batch_kernel<kWide>();
  allow_shared_bytes(kernel, card.shared_bytes);
  prefer_max_shared_memory(kernel);
  launch(kernel, shape, queue.stream, pass);
  finish(finishings, 2 * card.multiprocessors, card, queue.stream);
}

}  // namespace jaxggml::cuda
