#include "cuda/attention/launches.h"

#include "cuda/attention/areas.h"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kMostPackedBytes = 256 << 20;
// For each multiprocessor. With more, some run ahead of the others, which then finish alone.
constexpr uint32_t kBytesInFlight = 40 << 10;
constexpr uint32_t kMostResident = 4;  // Thread blocks of the streaming kernel on a multiprocessor.
// A thread block's warps take their steps side by side, so a shorter split would be no quicker.
constexpr uint32_t kShortSplitSteps = 8;
constexpr uint32_t kMostDirectSlots = 4;

// For one block group of a pool, with `heads` heads.
size_t partial_bytes(const AttentionSize& size, uint32_t heads) {
  return size_t{2} * heads * rows_of(size) * partial_floats(size.value_columns) * sizeof(float);
}

uint32_t wanted_warps(const StreamPass& pass, const StreamKernel& kernel) {
  const bool bound_by_memory = !pass.exact && pass.rows <= kernel.rows;
  if (!bound_by_memory) return kernel.most_warps;
  const uint32_t slot_bytes = kernel.step * (pass.area.k.pitch + pass.area.v.pitch) / 2;
  const uint32_t fewest = pass.area.v.route == Route::kInPlace ? 4 : 8;
  return std::clamp(kBytesInFlight / slot_bytes / 4 * 4, fewest, kernel.most_warps);
}

// Places what follows the rings, and gives its end.
uint32_t place_barriers(TiledPass& pass, const RingShape& last, TiledShape shape) {
  pass.barriers = last.offset + last.slots * last.slot_bytes;
  pass.query_factors = pass.barriers + 2 * kRingBarrierBytes;
  pass.traded = pass.query_factors + shape.rows() * sizeof(float);
  return pass.traded + (shape.is_wide() ? kTradedBytes : 0);
}

}  // namespace

size_t partials_workspace(const AttentionSize& size, uint32_t blocks, uint32_t tile_rows,
                          uint32_t heads) {
  const uint32_t block_groups = blocks / heads / ceil_div(rows_of(size), tile_rows);
  return block_groups > 1 ? block_groups * partial_bytes(size, heads) : 0;
}

dim3 divide(AttentionPass& pass, uint32_t tile_rows, uint32_t step, uint32_t blocks, bool pooled,
            Workspace partials) {
  const uint32_t heads = pass.round.heads.count;
  const uint32_t sequences = pass.round.end_sequence - pass.round.first_sequence;
  const uint32_t group_blocks = heads * ceil_div(pass.rows, tile_rows);
  pass.pool_sequences = pooled && 2 * group_blocks <= blocks ? sequences : 1;
  pass.stretch_log2 = std::bit_width(std::max(ceil_div(pass.pool_sequences, 32u), 32u) - 1);
  const uint32_t pools = sequences / pass.pool_sequences;
  const uint64_t steps =
      uint64_t{pass.pool_sequences} * std::max(ceil_div(pass.capacity, step), pass.fewest_steps);
  pass.block_groups = std::max<uint64_t>(
      1, std::min<uint64_t>({blocks / group_blocks / pools,
                             ceil_div<uint64_t>(steps, pass.fewest_steps),
                             partials.bytes / partial_bytes(pass, heads) / pools}));
  pass.step_log2 = std::countr_zero(step);
  pass.partials = reinterpret_cast<float*>(partials.data);
  return {group_blocks, pass.block_groups.count, pools};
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

  // A thread block fetches nothing between splits. If each has several, further blocks on the same
  // multiprocessor fill the gaps.
  const uint32_t splits = pass.sequences * pass.kv_heads * ceil_div(pass.rows, kernel.rows);
  const auto fitting = [&](uint32_t blocks) {
    const uint32_t reserved = (blocks - 1) * 1024;  // By the driver, for each further block.
    return (card.shared_bytes - reserved - blocks * pass.areas) / pass.area.bytes;
  };
  uint32_t resident = kMostResident;
  while (resident > 1 &&
         (4 * splits <= 3 * resident * card.multiprocessors || fitting(resident) < 8))
    resident /= 2;
  const uint32_t warps = std::min(wanted_warps(pass, kernel), fitting(resident)) / resident;
  if (warps == 0) throw std::invalid_argument("these heads overflow the card's shared memory");
  pass.fewest_steps = std::min(warps, kShortSplitSteps);
  allow_shared_bytes(kernel.function, card.shared_bytes);
  prefer_max_shared_memory(kernel.function);

  for_each_round(pass, kMostRoundSequences, pass.kv_heads, [&] {
    const dim3 grid = divide(pass, kernel.rows, kernel.step, resident * card.multiprocessors,
                             /*pooled=*/true, workspace);
    // This kernel and the merge kernel read the lengths without waiting for the previous kernel.
    const bool early = queue.start == Start::kReadAhead;
    const int bytes = pass.areas + warps * pass.area.bytes;
    launch(kernel.function, {grid, int(32 * warps), bytes, early}, queue.stream, pass);
    if (pass.block_groups.count > 1) merge_partials(pass, card, queue.stream);
  });
}

std::optional<uint32_t> tiled_shape_of(const AttentionSize& size) {
  const auto* shape = std::ranges::find_if(kTiledShapes, [&](TiledShape shape) {
    return size.latent == shape.latent && size.key_columns <= shape.key_columns &&
           size.value_columns <= shape.value_columns;
  });
  if (shape == std::end(kTiledShapes)) return std::nullopt;
  return shape - kTiledShapes;
}

Packing Packing::of(const AttentionSize& size, uint32_t shape) {
  const uint32_t positions = round_up(size.capacity, kMostTiledStep);
  const size_t head_bytes = size_t{positions} * kTiledShapes[shape].position_bytes();
  const uint32_t fitting = std::max<size_t>(kMostPackedBytes / head_bytes, 1);
  const uint32_t heads = even_split_size(size.kv_heads, fitting);
  const uint32_t sequences = even_split_size(size.sequences, std::max(fitting / size.kv_heads, 1u));
  const size_t lines = size_t{sequences} * heads;
  const size_t key_bytes = lines * 2 * positions * kTiledShapes[shape].key_columns;
  return {shape, positions, sequences, heads, key_bytes, lines * head_bytes};
}

bool attend_packed(const AttentionPass& common, const Packing& packing, Workspace workspace,
                   const Card& card, cudaStream_t stream) {
  require_workspace(workspace.bytes >= packing.bytes);
  const TiledShape shape = kTiledShapes[packing.shape];
  PackedPass pass{{common, pack_area(common)},
                  {workspace.data, shape.key_columns / kPanelColumns},
                  {workspace.data + packing.key_bytes, shape.value_columns / kPanelColumns},
                  packing.positions};
  const TiledKernel kernel = packed_kernel(packing.shape, pass.area.k.type, card.has_wgmma);
  const uint32_t queries = shape.query_bytes(), slots = 2;
  pass.key_ring = {queries, 2 * kernel.step * shape.key_columns, slots};
  pass.value_ring = {queries + slots * pass.key_ring.slot_bytes,
                     2 * kernel.step * shape.value_columns, slots};
  const int bytes = place_barriers(pass, pass.value_ring, shape);
  if (std::max<int>(bytes, kPackWarps * pass.area.bytes) > card.shared_bytes) return false;
  allow_shared_bytes(kernel.function, bytes);

  const Workspace partials{workspace.data + packing.bytes, workspace.bytes - packing.bytes};
  const bool early = card.path == Path::kHopper;
  for_each_round(pass, packing.sequences, packing.heads, [&] {
    const dim3 grid =
        divide(pass, shape.rows(), kernel.step, card.multiprocessors, /*pooled=*/false, partials);
    pack_cache(pass, card, stream);
    launch(kernel.function, {grid, kTiledThreads, bytes, early}, stream, pass);
    if (pass.block_groups.count > 1) merge_partials(pass, card, stream);
  });
  return true;
}

std::optional<DirectLaunch> DirectLaunch::plan(const Attention& attention, uint32_t index,
                                               const Card& card) {
  const TiledShape shape = kTiledShapes[index];
  const std::optional<Factors> copied = copied_type(attention);
  DirectLaunch launch{};
  DirectPass& pass = launch.layout_;
  launch.kernel_ = direct_kernel(index, copied.value_or(Factors::kBfloat), card.has_wgmma);
  launch.tile_rows_ = shape.rows();
  pass.unpacks = !copied;
  if (pass.unpacks) {
    pass.area = unpacking_area(attention);
  } else if (card.has_wgmma) {
    pass.key_boxes = panel_boxes(attention.k), pass.value_boxes = panel_boxes(attention.v);
  }
  pass.ring = {shape.query_bytes(), launch.kernel_.step * shape.position_bytes(), kMostDirectSlots};
  for (; pass.ring.slots > 0; --pass.ring.slots) {
    pass.areas = round_up(place_barriers(pass, pass.ring, shape), kSlotAlignment);
    launch.shared_bytes_ = pass.areas + kPackWarps * pass.area.bytes;
    if (launch.shared_bytes_ <= card.shared_bytes) return launch;
  }
  return std::nullopt;
}

void DirectLaunch::run(const AttentionPass& common, Workspace partials, const Card& card,
                       const Queue& queue) const {
  DirectPass pass = layout_;
  static_cast<AttentionPass&>(pass) = common;
  pass.start = queue.start;
  if (pass.latent) pass.fewest_steps = 1;  // One head is all that the multiprocessors can share.
  allow_shared_bytes(kernel_.function, card.shared_bytes);
  prefer_max_shared_memory(kernel_.function);
  for_each_round(pass, kMostRoundSequences, pass.kv_heads, [&] {
    const dim3 grid =
        divide(pass, tile_rows_, kernel_.step, card.multiprocessors, /*pooled=*/true, partials);
    launch(kernel_.function, {grid, kTiledThreads, shared_bytes_, queue.early()}, queue.stream,
           pass);
    if (pass.block_groups.count > 1) merge_partials(pass, card, queue.stream);
  });
}

}  // namespace jaxggml::cuda
