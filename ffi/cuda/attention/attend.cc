// Chooses the kernels for a call of flash_attn, and lays out their workspace.
#include "cuda/attention/attend.h"

#include "cuda/attention/launches.h"
#include "cuda/attention/lockstep/plan.h"

namespace jaxggml::cuda {
namespace {

// Up to this many rows, reading the cache again for each tile of rows costs less than packing it.
constexpr uint32_t kMostStreamedRows = 64;
constexpr uint32_t kStreamTileRows = 16;  // The most.
// Scratch is sized before the GPU is known, for one that runs this many thread blocks at once.
constexpr uint32_t kMostStreamBlocks = 640;
constexpr uint32_t kMostTiledBlocks = 160;

// A tiled kernel's place in kTiledShapes, or none if all is for the streaming kernel. That one
// would read a latent cache twice, and again for every eight heads.
std::optional<uint32_t> shape_for(const AttentionSize& size, bool exact) {
  const bool has_few_rows = !size.latent && rows_of(size) <= kMostStreamedRows;
  return exact || has_few_rows ? std::nullopt : tiled_shape_of(size);
}

AttentionPass pass_of(const Attention& attention) {
  AttentionPass pass{attention};
  pass.query_heads = attention.group();
  pass.rows = rows_of(attention);
  return pass;
}

// For tiles of so many rows. A token with more rows than that takes several.
template <class Size>
Size with_pieces_for(Size size, uint32_t tile_rows) {
  size.tokens = std::clamp(tile_rows / size.group(), 1u, size.tokens);
  return size;
}

// A list has its count and five arrays, and never more pieces than there are tokens.
size_t list_bytes(const AttentionSize& size) {
  return round_up<size_t>((1 + size_t{5} * size.tokens) * sizeof(int32_t), 256);
}

PieceList list_at(uint8_t* memory, const AttentionSize& size, uint32_t tile_rows) {
  const uint32_t tokens = with_pieces_for(size, tile_rows).tokens;
  const auto array = [&](size_t i) {
    return reinterpret_cast<int32_t*>(memory) + 1 + i * size.tokens;
  };
  return {tokens,
          std::min(size.tokens / tokens + size.sequences, size.tokens),
          reinterpret_cast<uint32_t*>(memory),
          array(0),
          array(1),
          array(2),
          array(3),
          array(4)};
}

// The call with a list's pieces for its sequences.
AttentionPass pass_of(Attention a, const PieceList& list) {
  a.sequences = list.capacity, a.tokens = list.tokens;
  a.layout.starts = list.starts, a.layout.lengths = {list.lengths, 1};
  a.q_offsets = {list.q_offsets, 1}, a.kv_lengths = {list.kv_lengths, 1};
  AttentionPass pass = pass_of(a);
  pass.owners = list.owners, pass.pieces = list.count;
  return pass;
}

// A direct kernel that only copies is quicker than reading the cache twice.
uint32_t most_streamed_rows(const AttentionSize& size, const DirectLaunch& direct) {
  return size.latent ? 0 : direct.unpacks() ? kMostStreamedRows : kStreamTileRows;
}

void attend_ragged(const Attention& a, const std::optional<DirectLaunch>& direct,
                   Workspace workspace, const Card& card, const Queue& queue) {
  const size_t lists = 2 * list_bytes(a);
  require_workspace(workspace.bytes >= lists);
  // With no more tokens than sequences, they are likely to have one each, and fit the smaller tile.
  const uint32_t wanted_rows = a.tokens <= a.sequences ? kStreamTileRows / 2 : kStreamTileRows;
  const uint32_t stream_rows = stream_kernel(pass_of(with_pieces_for(a, wanted_rows)), false).rows;
  const Cutting cutting{a, list_at(workspace.data, a, stream_rows),
                        list_at(workspace.data + lists / 2, a, direct ? direct->tile_rows() : 1),
                        direct ? most_streamed_rows(a, *direct) / a.group() : UINT32_MAX};
  cut_into_pieces(cutting, card, queue);

  const Workspace partials{workspace.data + lists, workspace.bytes - lists};
  if (cutting.most_streamed_tokens > 0) {
    attend_streaming(pass_of(a, cutting.streamed), partials, card, queue.then(Start::kEarly));
  }
  if (direct) direct->run(pass_of(a, cutting.tiled), partials, card, queue.then(Start::kEarly));
}

void require_addressable(const Attention& a, Workspace workspace) {
  require_aligned({a.q.data, a.k.data, a.v.data, a.out.data, workspace.data});
  if (a.pages.table && a.pages.size.count % kPackStep) {
    throw std::invalid_argument("the kernels need pages of a multiple of 16 positions");
  }
}

}  // namespace

size_t attention_workspace(const AttentionSize& size, bool exact) {
  const std::optional<uint32_t> shape = shape_for(size, exact);
  const auto partials = [&](uint32_t blocks, uint32_t tile_rows, uint32_t heads) {
    return partials_workspace(size.ragged ? with_pieces_for(size, tile_rows) : size, blocks,
                              tile_rows, heads);
  };
  const size_t streamed = partials(kMostStreamBlocks, kStreamTileRows, size.kv_heads);
  const auto tiled = [&](uint32_t heads) {
    return shape ? partials(kMostTiledBlocks, kTiledShapes[*shape].rows(), heads) : 0;
  };
  if (size.ragged) return 2 * list_bytes(size) + std::max(streamed, tiled(size.kv_heads));
  if (!shape) return streamed;
  if (size.latent) return tiled(size.kv_heads);
  const Packing packing = Packing::of(size, *shape);
  return packing.bytes + tiled(packing.heads);
}

void attend(const Attention& a, Workspace workspace, const Queue& queue) {
  require_addressable(a, workspace);
  const Card card = Card::current(queue.path);
  const AttentionPass pass = pass_of(a);
  if (attend_in_lockstep(pass, nullptr, workspace, card, queue)) return;
  const std::optional<uint32_t> shape = shape_for(a, a.exact);
  const bool is_direct = shape && (a.ragged || a.latent);
  const auto direct = is_direct ? DirectLaunch::plan(a, *shape, card) : std::nullopt;
  if (a.ragged) return attend_ragged(a, direct, workspace, card, queue);
  if (direct) return direct->run(pass, workspace, card, queue);
  if (shape && !is_direct &&
      attend_packed(pass, Packing::of(a, *shape), workspace, card, queue.stream))
    return;
  attend_streaming(pass, workspace, card, queue);
}

void store_and_attend(const RopeStore& store, const Queue& store_queue, const Attention& a,
                      Workspace workspace, const Queue& queue) {
  require_addressable(a, workspace);
  const bool waits = store_queue.start == Start::kReadAhead && queue.start == Start::kEarly;
  const Queue both = waits ? queue : store_queue;
  if (attend_in_lockstep(pass_of(a), &store, workspace, Card::current(queue.path), both)) return;
  rope_store(store, store_queue);
  attend(a, workspace, queue);
}

}  // namespace jaxggml::cuda
