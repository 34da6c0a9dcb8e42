#include "cuda/matvec/plan.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <numeric>

namespace jaxggml::cuda {
namespace {

// These are for one multiprocessor, and measured on an H100 or an H200.
// What it could have read in the time that a thread block takes to start,
constexpr double kStartBytes = 48'000;
// and to stage one activation.
constexpr double kColumnBytes = 4;
// A span takes as long to decode as this many bytes take to read, however few it has.
constexpr uint32_t kLeastSpanBytes = 128;
// Up to here, a product spends about as long starting and ending as it does streaming.
constexpr double kSmallBytes = 128'000;
// What memory can deliver while such a product multiplies and the next one starts.
constexpr uint64_t kLookaheadBytes = 56'000;
// Repeating a codebook's entries pays if it looks up this many spans for each byte of the copies.
constexpr double kSpansPerCodebookByte = 0.025;

// Past what hides memory's latency, more bytes in flight only let some multiprocessors fall behind.
constexpr uint32_t kStreamingWarps = 12, kLongStreamTiles = 64;

// The warps of a large product that fetch before the activations: as a rule, and after the rounder.
constexpr uint32_t kWarpsAhead = 4, kWarpsAheadOfRounder = 8;

// With fewer, thread blocks of one launch crowd onto the same multiprocessors.
constexpr uint32_t kFewestWarps = 8;

// With fewer pairs in a band, a thread block's results are too scattered.
constexpr uint32_t kFewestBandPairs = 4;
// Small bands may lengthen the longest slice by one part in so many.
constexpr uint32_t kUnevenShare = 24;

constexpr uint32_t kMostNeighbours = 4;

uint32_t span_values(const Stack& weights) {
  const FormatSizes format = sizes_of(weights.type);
  return format.is_blocked() ? kSpanValues : kFloatSpanBytes / format.bytes;
}

uint32_t squares_offset(const Product& product, const Stack& weights, uint32_t columns) {
  const uint32_t padded = round_up<uint32_t>(columns, kStagedColumns);
  if (is_rounded(product, weights)) return padded / kSpanValues * sizeof(RoundedSpan);
  return padded * sizeof(float) + padded / span_values(weights) * 16;
}

MatvecWeights weights_of(const Stack& stack, bool is_gate, uint32_t first_column) {
  const FormatSizes format = sizes_of(stack.type);
  return {.data = stack.data,
          .first_byte = first_column / format.values * format.bytes,
          .row_bytes = uint32_t(stack.row_bytes),
          .span_bytes = span_values(stack) / format.values * format.bytes,
          .type = stack.type,
          .is_gate = is_gate};
}

// Lanes add neighbouring spans until a few are left for the epilogue, unless the padding would
// leave too many idle. A tile cannot run on into the next row if the pass takes only a part of
// each.
uint32_t fold_log2(uint32_t spans, bool whole_rows) {
  constexpr uint32_t kMost = std::countr_zero<uint32_t>(kHalfTileSpans);
  const auto pads_little = [&](uint32_t log2) {
    return round_up(spans, 1u << log2) <= spans + spans / 16;
  };
  uint32_t log2 = whole_rows ? 0 : kMost;
  while (log2 < kMost && spans >> log2 > kSumsAtOnce && pads_little(log2 + 1)) ++log2;
  return log2;
}

// All that does not depend on the thread blocks.
MatvecPass pass_for(const PassWork& work, uint32_t most_tokens) {
  const Product& product = work.product;
  const Stack &up = product.up, &gate = product.gate, &first = work.up ? up : gate;
  const uint32_t tokens = is_rounded(product, first) ? most_tokens : 1,
                 set_size = product.set_size.count;
  const uint32_t spans = ceil_div(work.columns, span_values(first));
  const uint32_t fold = fold_log2(spans, work.columns == uint32_t(up.columns));
  MatvecPass pass{.batches = product.jobs / set_size * ceil_div(set_size, tokens),
                  .set_batches = ceil_div(set_size, tokens),
                  .tokens = tokens,
                  .second_half = uint32_t(up.rows / 2),
                  .first_column = work.first_column,
                  .columns = work.columns,
                  .span_log2 = uint32_t(std::countr_zero(span_values(first))),
                  .spans = spans,
                  .fold_log2 = fold,
                  .row_spans = round_up(spans, 1u << fold),
                  .row_sums = ceil_div(spans, 1u << fold),
                  .token_bytes = staged_bytes(product, first, work.columns),
                  .squares_offset = squares_offset(product, first, work.columns),
                  .is_rounded = is_rounded(product, first),
                  .has_norm = product.norm.gain.data != nullptr,
                  .has_glu = gate.data || product.activation != Activation::kNone,
                  .has_terms = product.has_terms(),
                  .product = product};
  for (const bool is_gate : {true, false}) {
    if (!(is_gate ? work.gate : work.up)) continue;
    const Stack& stack = is_gate ? gate : up;
    const MatvecWeights& weights = pass.weights[pass.matrices++] =
        weights_of(stack, is_gate, work.first_column);
    pass.ends_in_chunk |= stack.spanned_rows() * stack.row_bytes % 16 != 0;
    // There is room for a misaligned start and a last word, and the halves are on different banks.
    const uint32_t half_bytes = 15 + kHalfTileSpans * weights.span_bytes + 7;
    pass.half_slot_bytes = std::max(pass.half_slot_bytes, round_up(half_bytes - 64, 128u) + 64);
  }
  return pass;
}

uint32_t row_pairs(const MatvecPass& pass) { return ceil_div(pass.product.up.rows, 2); }

// The time of one batch, as bytes that memory would deliver meanwhile.
double batch_cost(const MatvecPass& pass) {
  double span_bytes = 0;
  for (uint32_t i = 0; i < pass.matrices; ++i)
    span_bytes += std::max(pass.weights[i].span_bytes, kLeastSpanBytes);
  return span_bytes * pass.row_spans.count * pass.product.up.rows;
}

// Of one matrix, for a row of each half.
uint32_t pair_sum_bytes(const MatvecPass& pass, uint32_t tokens) {
  return 2 * pass.row_sums * tokens * sizeof(float);
}

// Places the codebooks, and gives the offset after them. Their copies may take `room` bytes each.
uint32_t place_codebooks(MatvecPass& pass, uint32_t tokens, uint32_t room) {
  uint32_t offset = round_up<uint32_t>(
      sizeof(MatvecHead) + (pass.is_rounded ? tokens : 1) * pass.token_bytes, 128);
  pass.codebooks = 0;
  for (uint32_t i = 0; i < pass.matrices; ++i) {
    MatvecWeights& weights = pass.weights[i];
    weights.codebook = shared_codebook(sizes_of(weights.type), offset, room);
    if (i > 0 && weights.type == pass.weights[0].type) {
      weights.codebook = pass.weights[0].codebook;
    } else if (weights.codebook.bytes) {
      offset += weights.codebook.bytes, pass.codebooks = i + 1;
    }
  }
  return offset;
}

// Deals the pairs out to at most so many slices, and gives their count. Bands are as small as they
// can be, unless that would make the slices uneven.
uint32_t cut_bands(MatvecPass& pass, uint32_t slices) {
  const uint32_t pairs = row_pairs(pass), most = ceil_div(pairs, slices),
                 spans = pass.row_spans.count;
  const uint32_t least = std::max<uint32_t>(
      kHalfTileSpans / std::gcd<uint32_t>(spans, kHalfTileSpans), kFewestBandPairs);
  const uint32_t band = round_up(most, least) <= most + most / kUnevenShare ? least : most;
  const uint32_t bands = ceil_div(pairs, band);
  slices = std::min(slices, bands);
  pass.band_pairs = band, pass.band_tiles = ceil_div<uint32_t>(band * spans, kHalfTileSpans);
  pass.skipped_pairs = (slices - 1) * band;
  pass.slice_pairs = bands / slices * band, pass.long_slices = bands % slices;
  pass.last_slice = (bands - 1) % slices, pass.missing_pairs = bands * band - pairs;
  return slices;
}

uint32_t most_pairs(const MatvecPass& pass) {
  return pass.slice_pairs + (pass.long_slices ? pass.band_pairs.count : 0);
}

// Lays out shared memory, and gives its size.
uint32_t lay_out(MatvecPass& pass, uint32_t warps, uint32_t tokens, uint32_t codebook_room) {
  uint32_t offset = place_codebooks(pass, tokens, codebook_room);
  pass.sums_offsets[0] = pass.sums_offsets[1] = offset;
  for (uint32_t i = 0; i < pass.matrices; ++i) {
    pass.sums_offsets[pass.weights[i].is_gate] = offset;
    offset += round_up(most_pairs(pass) * pair_sum_bytes(pass, tokens), 128u);
  }
  pass.slots_offset = offset;
  return offset + 2 * warps * pass.half_slot_bytes;
}

// The warps that have room, if the sums get a little.
uint32_t most_warps(MatvecPass pass, uint32_t tokens, const Card& card) {
  const uint32_t taken = place_codebooks(pass, tokens, 0) + card.shared_bytes / 16;
  return std::min<uint32_t>(kMatvecMostWarps,
                            (card.shared_bytes - taken) / (2 * pass.half_slot_bytes));
}

// So that a slice's sums fit, and its offsets have 32 bits. It may exceed the count of rows.
uint32_t fewest_slices(MatvecPass pass, uint32_t warps, uint32_t tokens, int shared_bytes) {
  const int64_t room =
      shared_bytes - int64_t{place_codebooks(pass, tokens, 0)} - 2 * warps * pass.half_slot_bytes;
  const int64_t row_bytes = std::max(pass.weights[0].row_bytes, pass.weights[1].row_bytes);
  const int64_t pairs =
      std::min((room / pass.matrices - 127) / pair_sum_bytes(pass, tokens), INT32_MAX / row_bytes);
  return pairs > 0 ? ceil_div<uint32_t>(row_pairs(pass), pairs - pairs / kUnevenShare) : UINT32_MAX;
}

struct Slicing {
  uint32_t slices;      // Thread blocks for each batch,
  uint32_t neighbours;  // and on a multiprocessor at once.
};

int share_of(const Card& card, uint32_t neighbours) {
  return neighbours == 1 ? card.shared_bytes : card.shared_bytes / neighbours - kReservedBytes;
}

// More blocks per batch leave fewer multiprocessors idle in the last wave, but each has to start.
// Blocks that share a multiprocessor start together, but each stages its own activations.
Slicing slice_alone(const MatvecPass& pass, uint32_t warps, uint32_t tokens, const Card& card) {
  const int64_t batches = pass.batches.count;
  Slicing best{};
  double least = INFINITY;
  for (uint32_t neighbours = 1; neighbours <= (warps == kMatvecMostWarps ? kMostNeighbours : 1);
       neighbours *= 2) {
    const uint32_t fewest =
        fewest_slices(pass, warps / neighbours, tokens, share_of(card, neighbours));
    if (fewest > row_pairs(pass)) break;
    const int64_t wave = card.multiprocessors * neighbours,
                  first_waves = ceil_div(batches * fewest, wave);
    const double start = kStartBytes + (neighbours - 1.0) * kColumnBytes * pass.columns;
    for (int64_t waves = 1; waves <= 8; ++waves) {
      const uint32_t slices = std::clamp<int64_t>(
          (fewest > 1 ? first_waves - 1 + waves : waves) * wave / batches, fewest, row_pairs(pass));
      const double cost =
          ceil_div(batches * slices, wave) * (start + neighbours * batch_cost(pass) / slices);
      if (cost < least) least = cost, best = {slices, neighbours};
    }
  }
  return best;
}

// Of the longest slice.
uint32_t tiles_of(const MatvecPass& pass) {
  return pass.matrices *
         ceil_div<uint32_t>(most_pairs(pass) * pass.row_spans.count, kHalfTileSpans);
}

// Those that have tiles to multiply or columns to stage. More would only keep other kernels out.
uint32_t useful_warps(const MatvecPass& pass) {
  return std::clamp<uint32_t>(
      std::max(tiles_of(pass), ceil_div<uint32_t>(pass.columns, kStagedColumns)), kFewestWarps,
      kMatvecMostWarps);
}

// Whether memory alone sets the pace, for long enough that the start does not matter.
bool is_long_stream(const MatvecPass& pass) {
  const auto is_light = [](const MatvecWeights& own) {
    return !sizes_of(own.type).is_slow_to_decode && own.span_bytes <= kMostLoadedBytes;
  };
  return pass.tokens <= 2 && !pass.product.exact && tiles_of(pass) > kLongStreamTiles &&
         std::all_of(pass.weights, pass.weights + pass.matrices, is_light);
}

// Lays out shared memory with as many copies of the codebooks as pay and fit.
uint32_t lay_out_roomily(MatvecPass& pass, uint32_t warps, uint32_t tokens, uint32_t most_bytes) {
  const double spans = 2.0 * most_pairs(pass) * pass.row_spans.count;
  for (uint32_t room = std::min<double>(spans / kSpansPerCodebookByte, most_bytes);; room /= 2) {
    const uint32_t bytes = lay_out(pass, warps, tokens, room);
    if (bytes <= most_bytes || room == 0) return bytes;
  }
}

// Memory is idle around a small product, so it prefetches ranges from all over the next product's
// weights. That product then mixes L2 hits with misses, which keeps memory busy from its start.
Lookahead plan_lookahead(const Product* next, uint32_t warps, const Card& card) {
  if (!next || next->ids || card.path != Path::kHopper) return {};
  const auto each = [&](uint64_t bytes) -> uint32_t {
    return std::min<uint64_t>(bytes / warps, INT32_MAX) / 16 * 16;
  };
  const Stack& first = next->gate.data ? next->gate : next->up;
  const uint64_t bytes = uint64_t(first.rows) * first.row_bytes;
  // A small one fetches all its weights early by itself.
  if (bytes * (next->gate.data ? 2 : 1) <= kSmallBytes * card.multiprocessors) return {};
  return {first.data, each(bytes), each(std::min(bytes, kLookaheadBytes * card.multiprocessors))};
}

}  // namespace

bool is_rounded(const Product& product, const Stack& weights) {
  return sizes_of(weights.type).is_blocked() && !product.exact;
}

bool stage_alike(const Product& product) {
  return !product.gate.data || span_values(product.gate) == span_values(product.up);
}

uint32_t staged_bytes(const Product& product, const Stack& weights, uint32_t columns) {
  const uint32_t squares =
      product.norm.gain.data ? round_up<uint32_t>(columns, kStagedColumns) / 8 : 0;
  return squares_offset(product, weights, columns) + squares * sizeof(float);
}

uint32_t columns_per_pass(const Product& product, const Stack& weights, uint32_t tokens,
                          const Card& card) {
  const uint32_t columns = weights.columns, room = card.shared_bytes / 2 / tokens;
  const uint32_t most = room / staged_bytes(product, weights, kStagedColumns) * kStagedColumns;
  if (columns <= most) return columns;
  // Parts of rows are best whole tiles.
  const uint32_t tile = kHalfTileSpans * span_values(weights);
  return round_up(even_split_size(columns, most / tile * tile), tile);
}

MatvecLaunch plan_matvec(std::span<const PassWork> works, uint32_t tokens, Surroundings around,
                         const Card& card) {
  MatvecPasses joint{};
  const std::span passes(joint.passes, works.size());
  uint32_t warps = kMatvecMostWarps;
  double cost = 0;
  for (size_t i = 0; i < works.size(); ++i) {
    passes[i] = pass_for(works[i], tokens);
    warps = std::min(warps, most_warps(passes[i], tokens, card));
    cost += passes[i].batches.count * batch_cost(passes[i]);
  }
  // Thread blocks start in order, so those with the longest rows go first. Before them come
  // products of many batches, which cannot use every count of thread blocks.
  std::ranges::stable_sort(passes, std::greater(), [](const MatvecPass& pass) {
    return std::pair(pass.batches.count, pass.product.up.row_bytes);
  });
  const bool is_small = cost <= kSmallBytes * double(card.multiprocessors);

  std::ranges::fill(joint.first_blocks, UINT32_MAX);
  uint32_t slices[kMostJoinedProducts], blocks = 0, useful = 1, neighbours = 1;
  for (size_t i = 0; i < passes.size(); ++i) {
    MatvecPass& pass = passes[i];
    if (passes.size() == 1) {
      const Slicing alone = slice_alone(pass, warps, tokens, card);
      slices[i] = alone.slices, neighbours = alone.neighbours;
    } else {
      const double fair = std::round((card.multiprocessors - double(blocks)) * pass.batches.count *
                                     batch_cost(pass) / cost);
      slices[i] = std::clamp<int64_t>(fair / pass.batches.count,
                                      fewest_slices(pass, warps, tokens, card.shared_bytes),
                                      row_pairs(pass));
    }
    slices[i] = cut_bands(pass, slices[i]), joint.first_blocks[i] = blocks;
    blocks += pass.batches.count * slices[i], cost -= pass.batches.count * batch_cost(pass);
    useful = std::max(useful, useful_warps(pass));
  }
  warps = std::min(warps / neighbours, useful);
  if (is_long_stream(passes[0])) warps = std::min(warps, kStreamingWarps);

  // Loads of weights delay all later loads, and even the end of the previous kernel. So a small
  // product requests its weights before it waits for that kernel, and a large one few of them.
  // Memory would stand idle while the activations are rounded, though.
  const uint32_t warps_ahead = around.start != Start::kReadAhead ? kWarpsAhead
                               : around.staged                   ? kWarpsAheadOfRounder
                               : is_small                        ? warps
                                                                 : kWarpsAhead;
  const bool looks_ahead = is_small && (passes.size() > 1 || passes[0].batches.count == 1);
  Lookahead ahead = plan_lookahead(looks_ahead ? around.next : nullptr, blocks * warps, card);
  uint32_t bytes = 0;
  for (size_t i = 0; i < passes.size(); ++i) {
    MatvecPass& pass = passes[i];
    bytes = std::max(bytes, lay_out_roomily(pass, warps, tokens, share_of(card, neighbours)));
    pass.start = around.start, pass.warps_ahead = warps_ahead, pass.staged = around.staged,
    pass.lookahead = ahead;
    pass.vector_columns = around.staged || pass.product.up.columns % 8 ? 0 : pass.columns;
    ahead.data += uint64_t{pass.batches.count} * slices[i] * warps * ahead.pitch;
  }
  // The shares of Q, K and V take equally long, unless two get the same multiprocessor.
  if (passes.size() > 1 && !passes[0].product.ids)
    bytes = std::max<uint32_t>(bytes, card.shared_bytes / 2 + kReservedBytes);
  return {joint, {blocks, int(32 * warps), int(bytes), around.start != Start::kInTurn}};
}

}  // namespace jaxggml::cuda
