#include "cuda/attention/attend.h"

#include <numeric>
#include <optional>
#include <utility>

#include "cuda/attention/pass.h"
#include "cuda/card.h"
#include "formats/types/bf16.h"
#include "formats/types/f16.h"

#ifndef TUNE
#define TUNE(i, x) (x)
#endif

namespace jaxggml::cuda {
namespace {

// Up to here, reading the cache again for each tile of rows costs less than packing it.
constexpr uint32_t kMostStreamedRows = 64;
constexpr uint32_t kMostPackedBytes = 256 << 20;
constexpr uint32_t kMostRoundSequences = 65535;  // The limit of a grid.
// Scratch is sized without a card, for one that runs this many thread blocks at once.
constexpr uint32_t kMostStreamBlocks = 640;
constexpr uint32_t kMostTiledBlocks = 160;
constexpr uint32_t kFewestSteps = 4;

uint32_t rows_of(const AttentionSize& size) { return size.tokens * size.group(); }

// For one team of a pool, with `heads` heads.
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
    if (exact || rows_of(size) <= TUNE(0, kMostStreamedRows) || shape == std::end(kTiledShapes)) return {};
    const uint32_t positions = round_up(size.capacity, kMostTiledStep);
    const size_t head_bytes = size_t{2} * positions * (shape->key_columns + shape->value_columns);
    const uint32_t fitting = std::max<size_t>(kMostPackedBytes / head_bytes, 1);
    const auto even = [](uint32_t all, uint32_t most) { return ceil_div(all, ceil_div(all, most)); };
    const uint32_t heads = even(size.kv_heads, fitting);
    const uint32_t sequences = even(size.sequences, std::max(fitting / size.kv_heads, 1u));
    const size_t lines = size_t{sequences} * heads;
    return Packing{uint32_t(shape - kTiledShapes), positions, sequences, heads,
                   lines * 2 * positions * shape->key_columns, lines * head_bytes};
  }
};

class AreaLayout {
 public:
  AreaLayout(uint32_t step, uint32_t value_bytes) : step_(step), value_bytes_(value_bytes) {}

  // With `halves`, the tensor cores may multiply float16.
  CacheSlot slot(const Stack& stack, bool halves) {
    const uint32_t row_bytes = stack.row_bytes;
    const uint32_t chunks = ceil_div(row_bytes + 16 - std::gcd(row_bytes, 16u), 16u);
    const bool in_place = value_bytes_ == 2 && stack.columns % 16 == 0 && !stack.scale.data &&
                          (stack.type == BF16::kId || (halves && stack.type == F16::kId));
    unpacks_ |= !in_place;
    const uint32_t pitch = padded_pitch(16 * chunks), lanes = std::min(chunks, 32u);
    // Decoding reads a word past a row, and the tensor cores read whole tiles.
    const uint32_t gap = in_place ? 2 * (-stack.columns % (kUnpackedValues / step_)) : 0;
    return {.offset = take(step_ * pitch + gap + 16),
            .pitch = pitch,
            .chunks = chunks,
            .row_lanes = lanes,
            .rows_at_once = std::min(32 / lanes, step_),
            .factors = take(stack.scale.data ? step_ * stack.scale.columns * sizeof(float) : 0),
            .in_place = in_place,
            .type = in_place && stack.type == F16::kId ? Factors::kHalf : Factors::kBfloat};
  }

  WarpArea finish(const CacheSlot& k, const CacheSlot& v) {
    const uint32_t pitch = padded_pitch(kUnpackedValues / step_ * value_bytes_);
    return {k, v, take(unpacks_ ? step_ * pitch : 0), used_};
  }

 private:
  uint32_t take(uint32_t bytes) { return std::exchange(used_, used_ + bytes); }

  const uint32_t step_, value_bytes_;
  uint32_t used_ = 0;
  bool unpacks_ = false;
};

WarpArea warp_area(const Attention& a, uint32_t step, uint32_t value_bytes, bool half_values) {
  AreaLayout layout(step, value_bytes);
  const CacheSlot k = layout.slot(a.k, true), v = layout.slot(a.v, half_values);
  return layout.finish(k, v);
}

// Fills in how a round's work is divided, for `blocks` thread blocks at once, and gives its grid.
dim3 divide(AttentionPass& pass, uint32_t tile_rows, uint32_t step, uint32_t blocks, bool pooled,
            Workspace partials) {
  const uint32_t heads = pass.round.heads.count;
  const uint32_t sequences = pass.round.end_sequence - pass.round.first_sequence;
  const uint32_t team_blocks = heads * ceil_div(pass.rows, tile_rows);
  pass.pool_sequences = pooled && 2 * team_blocks <= blocks ? sequences : 1;
  const uint32_t pools = sequences / pass.pool_sequences;
  const uint64_t steps = uint64_t{pass.pool_sequences} * ceil_div(pass.capacity, step);
  pass.fewest_steps = TUNE(1, kFewestSteps);
  pass.teams = std::max<uint64_t>(
      1, std::min<uint64_t>({blocks / team_blocks / pools, ceil_div<uint64_t>(steps, pass.fewest_steps),
                             partials.bytes / partial_bytes(pass, heads) / pools}));
  pass.step_log2 = std::countr_zero(step);
  pass.partials = reinterpret_cast<float*>(partials.data);
  return {team_blocks, pass.teams.count, pools};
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

void attend_streaming(const AttentionPass& common, Workspace workspace, const Card& card,
                      cudaStream_t stream) {
  const StreamKernel kernel = stream_kernel(common.rows, common.value_columns, common.exact);
  StreamPass pass{common, warp_area(common, kernel.step, kernel.value_bytes, true)};
  pass.area.bytes =
      std::max<uint32_t>(pass.area.bytes, kernel.rows * partial_floats(kernel.columns) * sizeof(float));
  pass.query_pitch = padded_pitch(round_up(pass.key_columns, 32u) * kernel.value_bytes);
  pass.areas = kernel.rows * (kRowStateBytes + pass.query_pitch);
  const uint32_t resident = TUNE(2, 1);
  const uint32_t warps = std::min(TUNE(3, kernel.most_warps / resident), ((card.shared_bytes + 1024) / resident - 1024 - pass.areas) / pass.area.bytes);
  if (warps == 0) throw std::invalid_argument("this card has too little shared memory for such heads");
  const int bytes = pass.areas + warps * pass.area.bytes;
  allow_shared_bytes(kernel.function, card.shared_bytes);

  for_each_round(pass, kMostRoundSequences, pass.kv_heads, [&] {
    const dim3 grid = divide(pass, kernel.rows, kernel.step, resident * card.multiprocessors, true, workspace);
    launch(kernel.function, {grid, int(32 * warps), bytes}, stream, pass);
    if (pass.teams.count > 1 && !TUNE(4, 0)) merge_partials(pass, card.path == Path::kHopper && !TUNE(5, 0), stream);
  });
}

// False if the card has too little shared memory.
bool attend_tiled(const AttentionPass& common, const Packing& packing, Workspace workspace,
                  const Card& card, cudaStream_t stream) {
  require_workspace(workspace.bytes >= packing.bytes);
  const TiledShape shape = kTiledShapes[packing.shape];
  TiledPass pass{common,
                 warp_area(common, kPackStep, 2, false),
                 {workspace.data, shape.key_columns / kPanelColumns},
                 {workspace.data + packing.key_bytes, shape.value_columns / kPanelColumns},
                 packing.positions};
  const TiledKernel kernel = tiled_kernel(packing.shape, pass.area.k.type, card.has_wgmma);
  const uint32_t queries = 2 * kTiledRows * shape.key_columns, slots = TUNE(6, 2);
  pass.key_ring = {queries, 2 * kernel.step * shape.key_columns, slots};
  pass.value_ring = {queries + slots * pass.key_ring.slot_bytes, 2 * kernel.step * shape.value_columns, slots};
  pass.barriers = pass.value_ring.offset + slots * pass.value_ring.slot_bytes;
  const int bytes = pass.barriers + 2 * kRingBarrierBytes;
  if (std::max<int>(bytes, kPackWarps * pass.area.bytes) > card.shared_bytes) return false;
  allow_shared_bytes(kernel.function, bytes);

  const Workspace partials{workspace.data + packing.bytes, workspace.bytes - packing.bytes};
  const bool early = card.path == Path::kHopper;
  for_each_round(pass, packing.sequences, packing.heads, [&] {
    const dim3 grid = divide(pass, kTiledRows, kernel.step, card.multiprocessors, false, partials);
    pack_cache(pass, card, stream);
    if (TUNE(4, 0)) return;
    launch(kernel.function, {grid, kTiledThreads, bytes, early}, stream, pass);
    if (pass.teams.count > 1) merge_partials(pass, early, stream);
  });
  return true;
}

}  // namespace

size_t attention_workspace(const AttentionSize& size, bool exact) {
  const auto partials = [&](uint32_t blocks, uint32_t tile_rows, uint32_t heads) {
    const uint32_t teams = blocks / heads / ceil_div(rows_of(size), tile_rows);
    return teams > 1 ? teams * partial_bytes(size, heads) : 0;
  };
  const auto packing = Packing::of(size, exact);
  return packing ? packing->bytes + partials(kMostTiledBlocks, kTiledRows, packing->heads)
                 : partials(kMostStreamBlocks, 16, size.kv_heads);
}

void attend(const Attention& attention, Workspace workspace, Path path, cudaStream_t stream) {
  require_aligned({attention.q.data, attention.k.data, attention.v.data, attention.out.data, workspace.data});
  const Card card = Card::current(path);
  AttentionPass pass{attention};
  pass.query_heads = attention.group();
  pass.rows = rows_of(attention);
  const auto packing = Packing::of(attention, attention.exact);
  if (packing && attend_tiled(pass, *packing, workspace, card, stream)) return;
  attend_streaming(pass, workspace, card, stream);
}

}  // namespace jaxggml::cuda
