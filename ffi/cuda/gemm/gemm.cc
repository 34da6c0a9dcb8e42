// Launches the 8-bit GEMM. For each slab of tokens, one kernel rounds the activations. For each
// slab of rows, another then rounds the weights, unless they are FP8, and the GEMM follows.
#include "cuda/gemm/gemm.h"

#include <algorithm>
#include <set>
#include <utility>
#include <vector>

#include "cuda/card.h"
#include "cuda/format_sizes.h"
#include "cuda/gemm/layout.h"
#include "cuda/matmul/routed_slabs.h"
#include "cuda/rope/store_floats.h"
#include "cuda/tensor_map.h"

namespace jaxggml::cuda {
namespace {

constexpr int kWidths[] = {kGemmTileTokens};

// A strip's panels can stay in the L2 cache while the weights pass by. But a wave of tiles reads
// the least from memory if it is about square.
constexpr size_t kStripBytes = 16 << 20, kFewestStripTiles = 8, kMostStripTiles = 16;

// Of every eight rows that the tensor cores take, lane t gets the two from 2t on. So the box's axes
// are: the bytes, the rows of such a pair, the lanes, a lane's pairs, and the order's periods.
CUtensorMap boxes_of(const ByteRows& own, RowOrder order) {
  const uint64_t row = own.row_bytes;
  const uint32_t pairs = order.lane_rows / 2, rows = 1 << order.period_log2;
  const BoxAxis axes[] = {{row, kPanelBytes},
                          {2, 2, row},
                          {4, 4, order.lane_rows * row},
                          {pairs, pairs, 2 * row},
                          {own.rows / rows, kHalfRows / rows, rows * row}};
  return tensor_map(own.data, axes, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, /*swizzled=*/true);
}

Bytes operands_of(std::span<const Product> products, const Fp8Activations* fp8) {
  const auto is_tiled = [](const Product& own) {
    return own.up.scale.columns > 1 || own.gate.scale.columns > 1;
  };
  return !fp8                                      ? Bytes::kInt8
         : std::ranges::any_of(products, is_tiled) ? Bytes::kTiledFp8
                                                   : Bytes::kFp8;
}

bool has_wgmma_kernel(const Card& card) {
  return card.has_wgmma && wgmma_gemm_kernel(Bytes::kInt8).shared_bytes <= card.shared_bytes;
}

// The heads that a product gives, if the epilogue can do their part of the store.
std::optional<RopeStore::Kind> kind_of(const Product& product, const RopeStore& store) {
  for (const auto kind : {RopeStore::kQueries, RopeStore::kKeys, RopeStore::kValues}) {
    const Encoding& rows = store.heads[kind].rows;
    const uint32_t count = store.heads[kind].count, pairs = store.heads[kind].rotation.pairs;
    const bool is_whole = rows.x.data == product.out.data &&
                          count * rows.columns == product.up.rows &&
                          uint32_t(store.layout.count) == product.jobs;
    const bool suits =
        (rows.columns == 64 || rows.columns == 128) && (pairs == 0 || 2 * pairs == rows.columns);
    if (is_whole && suits && !product.residual.values.data) return kind;
  }
  return std::nullopt;
}

class Gemm {
 public:
  Gemm(std::span<const Product> products, const Fp8Activations* fp8, GemmEnds ends,
       std::span<const Workspace> workspaces, const Queue& queue)
      : products_(products),
        fp8_(fp8),
        experts_(ends.experts),
        store_(ends.store),
        workspaces_(workspaces),
        card_(Card::current(queue.path)),
        queue_(queue),
        kernel_((has_wgmma_kernel(card_) ? wgmma_gemm_kernel
                                         : mma_gemm_kernel)(operands_of(products, fp8))) {
    if (fp8 && !card_.has_fp8_cores)
      throw std::invalid_argument("this program's FP8 product needs kernels for sm_89 or newer");
    allow_shared_bytes(kernel_.function, kernel_.shared_bytes);
  }

  // For the first product's jobs, which with ids must fit one slab.
  void run() {
    const Product& first = products_[0];
    const GemmLayout layout(first);
    Workspace room{workspaces_[0].data + layout.weight_bytes,
                   workspaces_[0].bytes - layout.weight_bytes};
    const TokenTiles all = tiles_of(first, kGemmTileTokens, kWidths,
                                    first.ids ? take_groups(room, first.jobs) : Groups{});
    if (first.ids) group(first, all, kWidths, card_.multiprocessors, next_queue());
    const uint32_t step =
        first.ids ? all.count : even_split_size(all.count, layout.slots / kGemmTileTokens);
    for (uint32_t tile = 0; tile < all.count; tile += step) {
      GemmPass pass{.tiles = first.ids ? all : all.part(tile, std::min(step, all.count - tile)),
                    .chunks = uint32_t(layout.chunks)};
      round_tokens(pass, room.data);
      for (uint32_t slab = 0; take_rows(pass, slab); ++slab) multiply(pass);
    }
  }

 private:
  Queue next_queue() { return std::exchange(queue_, queue_.then(Start::kEarly)); }

  void round_tokens(GemmPass& pass, uint8_t* room) {
    auto* scales =
        reinterpret_cast<float*>(room + size_t{pass.tiles.slots} * pass.chunks * kChunkColumns);
    pass.panels = {room, scales, pass.chunks * kChunkPanels};
    pass.chunk_scales = scales + pass.tiles.slots;
    const Packing packing{.product = products_[0],
                          .fp8 = fp8_ ? *fp8_ : Fp8Activations{},
                          .tiles = pass.tiles,
                          .panels = pass.panels};
    if (fp8_) return pack(packing, next_queue().early(), queue_.stream);
    float* chunk_scales = scales + pass.tiles.slots;
    cells_ = store_ ? reinterpret_cast<int32_t*>(chunk_scales + pass.chunks * pass.tiles.slots)
                    : nullptr;
    round_activations({packing, chunk_scales, cells_, store_ ? *store_ : RopeStore{}}, experts_,
                      next_queue());
  }

  void add_store(GemmPart& part) const {
    const RopeStore::Kind kind = *kind_of(part.product, *store_);
    const Heads& heads = store_->heads[kind];
    part.heads = {uint32_t(heads.rows.columns), heads.norm, heads.rotation};
    part.product.out = *plain_floats(*store_, kind);
    if (kind != RopeStore::kQueries) part.destinations = cells_;
  }

  // Makes a part of each product that has such a slab. False if none has.
  bool take_rows(GemmPass& pass, uint32_t slab) {
    std::vector<WeightSlab> to_round;
    std::ranges::fill(pass.first_row_tiles, UINT32_MAX);
    uint32_t parts = pass.row_tiles = 0;
    for (size_t i = 0; i < products_.size(); ++i) {
      const Product& own = products_[i];
      const GemmLayout layout(own);
      const uint32_t first_row = slab * layout.rows, rows = own.up.rows;
      if (first_row >= rows) continue;
      const auto rows_of = [&](const Stack& stack, uint8_t* room) -> ByteRows {
        if (fp8_)
          return {const_cast<uint8_t*>(stack.data), uint32_t(stack.row_bytes),
                  uint32_t(stack.pitch_rows), uint32_t(stack.spanned_rows())};
        ByteRows to{room, pass.chunks * kChunkColumns, uint32_t(layout.rows),
                    uint32_t(stack.count * layout.rows)};
        to.scales = reinterpret_cast<float*>(room + size_t{to.rows} * to.row_bytes);
        return to_round.emplace_back(stack, first_row, to).to;
      };
      GemmPart& part = pass.parts[parts] = {
          .second_half = own.gate.data ? 0 : kHalfRows,
          .first_row = first_row,
          .product = own,
          .destinations = reinterpret_cast<const int32_t*>(pass.tiles.groups.jobs)};
      if (store_) add_store(part);
      part.order = RowOrder::of(part.product.out.type);
      part.halves[0] = rows_of(own.up, workspaces_[i].data);
      part.halves[1] = own.gate.data ? rows_of(own.gate, workspaces_[i].data + layout.stack_bytes)
                                     : part.halves[0];
      for (int half = 0; half < 2 && kernel_.cluster > 1; ++half)
        part.boxes[half] = boxes_of(part.halves[half], part.order);
      pass.first_row_tiles[parts++] = pass.row_tiles;
      pass.row_tiles +=
          ceil_div(std::min<uint32_t>(layout.rows, rows - first_row), kHalfRows + part.second_half);
    }
    if (!to_round.empty()) round_weights(to_round, /*beside=*/slab == 0, next_queue());
    return parts > 0;
  }

  void multiply(GemmPass& pass) {
    const size_t tile_bytes = size_t{pass.chunks} * kChunkColumns * kGemmTileTokens;
    pass.strip = std::min<uint32_t>(
        pass.tiles.count, std::clamp(kStripBytes / tile_bytes, kFewestStripTiles, kMostStripTiles));
    pass.strip_tiles = pass.strip.count * pass.row_tiles;
    const uint32_t blocks =
        std::min<uint64_t>(uint64_t{kernel_.tile_blocks} * pass.tiles.count * pass.row_tiles,
                           card_.multiprocessors / kernel_.cluster * kernel_.cluster);
    launch(kernel_.function,
           {blocks, kernel_.threads, kernel_.shared_bytes, next_queue().early(), kernel_.cluster},
           queue_.stream, pass);
  }

  const std::span<const Product> products_;
  const Fp8Activations* const fp8_;
  const ExpertBlock* const experts_;
  const RopeStore* const store_;
  const std::span<const Workspace> workspaces_;
  const Card card_;
  Queue queue_;
  const GemmKernel kernel_;
  int32_t* cells_ = nullptr;
};

void check(const Product& own, bool is_fp8, Workspace workspace) {
  const auto suits = [&](const Stack& w) {
    require_aligned({w.data, w.bias.data, w.scale.row_shift ? nullptr : w.scale.data});
    return !w.data || (is_fp8 ? w.rows % kBandRows == 0 && w.columns % 16 == 0 &&
                                    w.spanned_rows() < INT32_MAX - 1024
                              : w.rows % 8 == 0 && sizes_of(w.type).is_blocked());
  };
  if (own.exact || (own.ids && !is_fp8) || !suits(own.up) || !suits(own.gate))
    throw std::invalid_argument("this product is not for the 8-bit GEMM");
  require_aligned(
      {own.x.data, own.norm.gain.data, own.residual.values.data, own.out.data, workspace.data});
  require_workspace(workspace.bytes >= GemmLayout(own).bytes);
}

}  // namespace

size_t gemm_workspace(const ProductSize& size) { return GemmLayout(size).bytes; }

bool gemm_can_store(std::span<const Product> products, const RopeStore& store, const Queue& queue) {
  const auto& [queries, keys, values] = store.heads;
  if (products.size() != 3 || !has_wgmma_kernel(Card::current(queue.path)) ||
      !stores_floats(store) || keys.pages.size.count != values.pages.size.count)
    return false;
  std::set<std::optional<RopeStore::Kind>> kinds;
  for (const Product& own : products) kinds.insert(kind_of(own, store));
  return kinds.size() == 3 && !kinds.contains(std::nullopt);
}

void gemm(std::span<const Product> products, const Fp8Activations* fp8,
          std::span<const Workspace> workspaces, const Queue& queue, GemmEnds ends) {
  const Product& first = products[0];
  const auto can_join = [&](const Product& own) {
    return !own.ids && !own.gate.data && own.jobs == first.jobs && own.up.count == first.up.count &&
           own.x.data == first.x.data && own.norm.gain.data == first.norm.gain.data;
  };
  if (products.size() > kMostJoinedProducts ||
      (products.size() > 1 && !std::ranges::all_of(products, can_join)))
    throw std::invalid_argument("these products cannot share a launch");
  for (size_t i = 0; i < products.size(); ++i) check(products[i], fp8, workspaces[i]);
  if (!first.ids) return Gemm(products, fp8, ends, workspaces, queue).run();
  const int value_bytes = fp8->rounded ? 1 : bytes_of(first.x.type);
  for (const Product& slab : routed_slabs(first, GemmLayout(first).slots, value_bytes)) {
    Fp8Activations own = *fp8;
    if (own.scale_per_token) own.scales += first.input_of(slab.ids - first.ids);
    Gemm({&slab, 1}, &own, {}, workspaces, queue).run();
  }
}

}  // namespace jaxggml::cuda
