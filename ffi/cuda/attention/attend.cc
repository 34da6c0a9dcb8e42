#include "cuda/attention/attend.h"

#include <optional>

#include "cuda/attention/areas.h"

namespace jaxggml::cuda {
namespace {

// Up to this many rows, reading the cache again for each tile of rows costs less than packing it.
constexpr uint32_t kMostStreamedRows = 64;
constexpr uint32_t kMostPackedBytes = 256 << 20;
constexpr uint32_t kMostRoundSequences = 65535;  // The limit of a grid.
// Scratch is sized before the GPU is known, for one that runs this many thread blocks at once.
constexpr uint32_t kMostStreamBlocks = 320;
constexpr uint32_t kMostTiledBlocks = 160;
// For each multiprocessor. With more, some run ahead of the others, which then finish alone.
constexpr uint32_t kBytesInFlight = 40 << 10;

uint32_t rows_of(const AttentionSize& size) { return size.tokens * size.group(); }

// For one block group of a pool, with `heads` heads.
size_t partial_bytes(const AttentionSize& size, uint32_t heads) {
  return size_t{2} * heads * rows_of(size) * partial_floats(size.value_columns) * sizeof(float);
}

// The tiled kernel's rounds, and the scratch that they take.
struct Packing {
  uint32_t shape;
  uint32_t positions;
  uint32_t sequences, heads;  // Of a round.
  size_t key_bytes, bytes;

  static std::optional<Packing> of(const AttentionSize& size, bool exact) {
    const auto* shape = std::ranges::find_if(kTiledShapes, [&](TiledShape shape) {
      return size.key_columns <= shape.key_columns && size.value_columns <= shape.value_columns;
    });
    if (exact || rows_of(size) <= kMostStreamedRows || shape == std::end(kTiledShapes)) return {};
    const uint32_t positions = round_up(size.capacity, kMostTiledStep);
    const size_t head_bytes = size_t{2} * positions * (shape->key_columns + shape->value_columns);
    const uint32_t fitting = std::max<size_t>(kMostPackedBytes / head_bytes, 1);
    const uint32_t heads = even_split_size(size.kv_heads, fitting);
    const uint32_t sequences =
        even_split_size(size.sequences, std::max(fitting / size.kv_heads, 1u));
    const size_t lines = size_t{sequences} * heads;
    return Packing{uint32_t(shape - kTiledShapes),
                   positions,
                   sequences,
                   heads,
                   lines * 2 * positions * shape->key_columns,
                   lines * head_bytes};
  }
};

// Fills in how a round's work is divided, for `blocks` thread blocks at once, and gives its grid.
dim3 divide(AttentionPass& pass, uint32_t tile_rows, uint32_t step, uint32_t blocks, bool pooled,
            Workspace partials) {
  const uint32_t heads = pass.round.heads.count;
  const uint32_t sequences = pass.round.end_sequence - pass.round.first_sequence;
  const uint32_t group_blocks = heads * ceil_div(pass.rows, tile_rows);
  pass.pool_sequences = pooled && 2 * group_blocks <= blocks ? sequences : 1;
  const uint32_t pools = sequences / pass.pool_sequences;
  const uint64_t steps = uint64_t{pass.pool_sequences} * ceil_div(pass.capacity, step);
  pass.block_groups = std::max<uint64_t>(
      1, std::min<uint64_t>({blocks / group_blocks / pools, ceil_div<uint64_t>(steps, kFewestSteps),
                             partials.bytes / partial_bytes(pass, heads) / pools}));
  pass.step_log2 = std::countr_zero(step);
  pass.partials = reinterpret_cast<float*>(partials.data);
  return {group_blocks, pass.block_groups.count, pools};
}

void for_each_round(AttentionPass& pass, uint32_t sequences, uint32_t heads, auto run) {
  for (uint32_t sequence = 0; sequence < pass.sequences; sequence += sequences) {
    for (uint32_t head = 0; head < pass.kv_heads; head += heads) {
      pass.round = {sequence, std::min(sequence + sequences, pass.sequences), head,
                    std::min(heads, pass.kv_heads - head)};
      run();
    }
  }
}

uint32_t wanted_warps(const StreamPass& pass, const StreamKernel& kernel) {
  const bool bound_by_memory = !pass.exact && pass.rows <= kernel.rows;
  if (!bound_by_memory) return kernel.most_warps;
  const uint32_t slot_bytes = kernel.step * (pass.area.k.pitch + pass.area.v.pitch) / 2;
  const uint32_t fewest = pass.area.v.route == Route::kInPlace ? 4 : 8;
  return std::clamp(kBytesInFlight / slot_bytes / 4 * 4, fewest, kernel.most_warps);
}

void attend_streaming(const AttentionPass& common, Workspace workspace, const Card& card,
                      const Queue& queue) {
  const bool hopper = card.path == Path::kHopper;
  const StreamKernel kernel =
      stream_kernel(common, hopper && cache_fits_boxes(common.k) && cache_fits_boxes(common.v));
  StreamPass pass{common, stream_area(common, kernel)};
  pass.query_pitch = padded_pitch(round_up(pass.key_columns, 32u) * kernel.value_bytes);
  pass.barriers = kernel.rows * (kRowStateBytes + pass.query_pitch);
  pass.areas = round_up(pass.barriers + 16 * kernel.most_warps, kSlotAlignment);
  if (kernel.box_copies) {
    pass.key_boxes = cache_boxes(pass.k, pass.area.k, kernel.step);
    pass.value_boxes = cache_boxes(pass.v, pass.area.v, kernel.step);
  }

  // A thread block fetches nothing between splits. If each has many, a second block on the same
  // multiprocessor fills the gaps.
  const uint32_t splits = pass.sequences * pass.kv_heads * ceil_div(pass.rows, kernel.rows);
  const auto fitting = [&](uint32_t blocks) {
    const uint32_t reserved = (blocks - 1) * 1024;  // By the driver, for each further block.
    return (card.shared_bytes - reserved - blocks * pass.areas) / pass.area.bytes;
  };
  const uint32_t resident = splits > 8u * card.multiprocessors && fitting(2) >= 8 ? 2 : 1;
  const uint32_t warps = std::min(wanted_warps(pass, kernel), fitting(resident)) / resident;
  if (warps == 0) throw std::invalid_argument("these heads overflow the card's shared memory");
  allow_shared_bytes(kernel.function, card.shared_bytes);
  prefer_max_shared_memory(kernel.function);

  for_each_round(pass, kMostRoundSequences, pass.kv_heads, [&] {
    const dim3 grid = divide(pass, kernel.rows, kernel.step, resident * card.multiprocessors,
                             /*pooled=*/true, workspace);
    // This kernel and the merge kernel read the lengths without waiting for the previous kernel.
    const bool early = queue.start == Start::kReadAhead;
    const int bytes = pass.areas + warps * pass.area.bytes;
    launch(kernel.function, {grid, int(32 * warps), bytes, early}, queue.stream, pass);
    if (pass.block_groups.count > 1) merge_partials(pass, hopper, queue.stream);
  });
}

// False if the card has too little shared memory.
bool attend_tiled(const AttentionPass& common, const Packing& packing, Workspace workspace,
                  const Card& card, cudaStream_t stream) {
  require_workspace(workspace.bytes >= packing.bytes);
  const TiledShape shape = kTiledShapes[packing.shape];
  TiledPass pass{common,
                 pack_area(common),
                 {workspace.data, shape.key_columns / kPanelColumns},
                 {workspace.data + packing.key_bytes, shape.value_columns / kPanelColumns},
                 packing.positions};
  const TiledKernel kernel = tiled_kernel(packing.shape, pass.area.k.type, card.has_wgmma);
  const uint32_t queries = 2 * kTiledRows * shape.key_columns, slots = 2;
  pass.key_ring = {queries, 2 * kernel.step * shape.key_columns, slots};
  pass.value_ring = {queries + slots * pass.key_ring.slot_bytes,
                     2 * kernel.step * shape.value_columns, slots};
  pass.barriers = pass.value_ring.offset + slots * pass.value_ring.slot_bytes;
  const int bytes = pass.barriers + 2 * kRingBarrierBytes;
  if (std::max<int>(bytes, kPackWarps * pass.area.bytes) > card.shared_bytes) return false;
  allow_shared_bytes(kernel.function, bytes);

  const Workspace partials{workspace.data + packing.bytes, workspace.bytes - packing.bytes};
  const bool early = card.path == Path::kHopper;
  for_each_round(pass, packing.sequences, packing.heads, [&] {
    const dim3 grid =
        divide(pass, kTiledRows, kernel.step, card.multiprocessors, /*pooled=*/false, partials);
    pack_cache(pass, card, stream);
    launch(kernel.function, {grid, kTiledThreads, bytes, early}, stream, pass);
    if (pass.block_groups.count > 1) merge_partials(pass, early, stream);
  });
  return true;
}

}  // namespace

size_t attention_workspace(const AttentionSize& size, bool exact) {
  const auto partials = [&](uint32_t blocks, uint32_t tile_rows, uint32_t heads) {
    const uint32_t block_groups = blocks / heads / ceil_div(rows_of(size), tile_rows);
    return block_groups > 1 ? block_groups * partial_bytes(size, heads) : 0;
  };
  const auto packing = Packing::of(size, exact);
  return packing ? packing->bytes + partials(kMostTiledBlocks, kTiledRows, packing->heads)
                 : partials(kMostStreamBlocks, 16, size.kv_heads);
}

void attend(const Attention& attention, Workspace workspace, const Queue& queue) {
  require_aligned(
      {attention.q.data, attention.k.data, attention.v.data, attention.out.data, workspace.data});
  const Card card = Card::current(queue.path);
  AttentionPass pass{attention};
  pass.query_heads = attention.group();
  pass.rows = rows_of(attention);
  const auto packing = Packing::of(attention, attention.exact);
  if (packing && attend_tiled(pass, *packing, workspace, card, queue.stream)) return;
  attend_streaming(pass, workspace, card, queue);
}

}  // namespace jaxggml::cuda
