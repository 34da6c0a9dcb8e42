// Lays out the workspace and the shared memory of attention's backward pass, and launches it.
#include <bit>

#include "cuda/attention/backward/pass.h"
#include "cuda/card.h"
#include "cuda/context.h"
#include "cuda/workspace_parts.h"
#include "ops/attention.h"
#include "ops/blocks.h"

namespace jaxggml::cuda {
namespace {

// Two for each SM of a large card. With fewer, the longest tile of keys would set the time.
constexpr uint32_t kFewestKeyBlocks = 256;
constexpr uint32_t kFewestSlots = 2;

uint32_t columns_of(const AttentionSize& size) {
  return std::bit_ceil(std::max({size.key_columns, size.value_columns, kPanelColumns}));
}

uint32_t splits_of(const AttentionSize& size) {
  const uint64_t tiles =
      uint64_t{size.sequences} * size.kv_heads * ceil_div(size.capacity, kBackwardRowMultiple);
  uint32_t splits = 1;
  while (splits < size.group() && (size.group() % splits || tiles * splits < kFewestKeyBlocks)) {
    ++splits;
  }
  return splits;
}

// Gives the pass its parts of the workspace that starts at `start`, and returns their size.
size_t lay_out_workspace(BackwardPass& pass, const AttentionSize& size, const void* start) {
  require(!size.latent && columns_of(size) <= kMostBackwardColumns, "the heads are too large");
  WorkspaceParts parts(start);
  const auto side = [&](uint32_t sequences, uint32_t heads, uint32_t rows) {
    PackedSide own{{},
                   sequences,
                   heads,
                   round_up(rows, kBackwardRowMultiple),
                   columns_of(size) / kPanelColumns};
    const size_t each = size_t(narrow(own.all_rows())) * own.panels * kPanelRowBytes;
    for (uint8_t*& matrix : own.matrices) matrix = parts.take(each);
    return own;
  };
  pass.queries = side(size.ragged ? 1 : size.sequences, size.heads, size.tokens);
  pass.keys = side(size.sequences, size.kv_heads, size.capacity);
  for (float** statistic : {&pass.bases, &pass.deltas}) {
    *statistic = reinterpret_cast<float*>(parts.take(pass.queries.all_rows() * sizeof(float)));
  }
  pass.splits = splits_of(size);
  const size_t rows = size_t{size.sequences} * size.capacity * size.kv_heads * pass.splits;
  const auto sums = [&](OutputFloats result, uint32_t columns) {
    return pass.splits > 1 ? OutputFloats{parts.take(rows * columns * sizeof(float))} : result;
  };
  pass.key_sums = sums(pass.dk, size.key_columns);
  pass.value_sums = sums(pass.dv, size.value_columns);
  return parts.bytes();
}

// Returns the bytes that the kernel needs, or 0 if the card has too few.
int lay_out_shared(BackwardPass& pass, const BackwardKernel& kernel, const Card& card) {
  const uint32_t row_bytes = 2 * pass.keys.panels * kPanelRowBytes;
  const uint32_t tile = kernel.tile_rows * row_bytes, statistics = kMostSlots * 8 * kernel.key_step;
  const int32_t fixed = tile + statistics + kRingBarrierBytes + 8;
  const auto ring = [&](uint32_t step) {
    const uint32_t slots = std::max(card.shared_bytes - fixed, 0) / (step * row_bytes);
    return RingShape{tile, step * row_bytes, std::min<uint32_t>(slots, kMostSlots)};
  };
  const RingShape &queries = pass.query_ring = ring(kernel.query_step),
                  &keys = pass.key_ring = ring(kernel.key_step);
  const uint32_t rings = std::max(queries.slots * queries.slot_bytes, keys.slots * keys.slot_bytes);
  pass.statistics = tile + rings, pass.barriers = pass.statistics + statistics;
  return std::min(queries.slots, keys.slots) < kFewestSlots ? 0 : fixed + rings;
}

BackwardPass pass_of(const FlashAttnBackwardStep& step) {
  const Attention a = problem_of(step);
  require(!a.pages.table && !a.bias.data && !a.distance_bias && !a.hadamard && !a.exact,
          "the backward pass takes no pages, bias or transform, and is not exact");
  const auto floats = [](const Blocks& cache) {
    require(
        cache.data.shape.back() == cache.columns && bytes_of(cache.data.type) > 1 && !cache.scale,
        "the backward pass needs a cache of plain floats");
    return cache.data.input();
  };
  return {.attention = a,
          .k = floats(step.k),
          .v = floats(step.v ? step.v : step.k),
          .d_out = step.d_out.input(),
          .d_logsumexp = step.d_logsumexp.as<const float>(),
          .dq = step.dq.output(),
          .dk = step.dk.output(),
          .dv = step.dv.output()};
}

}  // namespace

size_t workspace_bytes(const FlashAttnBackwardStep& step) {
  BackwardPass pass{};
  return lay_out_workspace(pass, size_of(step), nullptr);
}

void run(const FlashAttnBackwardStep& step, const Context& context) {
  BackwardPass pass = pass_of(step);
  const Attention& a = pass.attention;
  const Workspace workspace = workspace_of(step.workspace);
  require_aligned({a.q.data, a.k.data, a.v.data, a.out.data, pass.d_out.data, pass.dq.data,
                   pass.dk.data, pass.dv.data, workspace.data});
  require_workspace(lay_out_workspace(pass, a, workspace.data) <= workspace.bytes);

  const Card card = Card::current(context.queue.path);
  BackwardKernel kernel = backward_kernel(columns_of(a), card.has_wgmma);
  if (!lay_out_shared(pass, kernel, card)) kernel = backward_kernel(columns_of(a), false);
  const int shared_bytes = lay_out_shared(pass, kernel, card);
  require(shared_bytes > 0, "the card has too little shared memory");
  pass.key_blocks = a.sequences * a.kv_heads * pass.splits * ceil_div(a.capacity, kernel.tile_rows);
  const uint32_t query_blocks =
      pass.queries.sequences * a.heads * ceil_div(a.tokens, kernel.tile_rows);

  const cudaStream_t stream = context.queue.stream;
  pack_sides(pass, context.queue.early(), stream);
  allow_shared_bytes(kernel.function, card.shared_bytes);
  const dim3 grid(kernel.key_rounds * pass.key_blocks + query_blocks);
  launch(kernel.function, {grid, kernel.threads, shared_bytes}, stream, pass);
  if (pass.splits > 1) add_splits(pass, stream);
}

}  // namespace jaxggml::cuda
