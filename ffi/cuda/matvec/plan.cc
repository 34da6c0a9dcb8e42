#include "cuda/matvec/plan.h"

#include <algorithm>
#include <cmath>
#include <vector>

namespace jaxggml::cuda {
namespace {

struct Tuning {
  // Smaller tiles let arithmetic start sooner and end sooner; larger ones cost fewer instructions.
  int tile_bytes;
  // Per warp. Past what hides memory's latency, more only makes the first tiles arrive later.
  int bytes_in_flight;
  // What a multiprocessor could have read in the time that a thread block takes to start.
  int start_bytes;
  // The same, for staging one activation.
  int column_bytes;
};

// Both measured on an H100.
constexpr Tuning kHopper = {
    .tile_bytes = 2600, .bytes_in_flight = 5200, .start_bytes = 48'000, .column_bytes = 4};
constexpr Tuning kAmpere = {
    .tile_bytes = 2600, .bytes_in_flight = 10'400, .start_bytes = 48'000, .column_bytes = 4};

// For a format that has few instructions to spare for each tile. Measured on an H200.
constexpr Tuning kHopperSlow = {
    .tile_bytes = 5800, .bytes_in_flight = 12'000, .start_bytes = 48'000, .column_bytes = 4};

const Tuning& tuning_of(const MatvecKernel& kernel, const Card& card) {
  if (card.path != Path::kHopper) return kAmpere;
  return kernel.is_slow_to_decode ? kHopperSlow : kHopper;
}

// These two are for one multiprocessor, and measured on an H100.
// Up to here, a product spends about as long starting and ending as it does streaming.
constexpr double kSmallBytes = 128'000;
// What memory can deliver while such a product multiplies and the next one starts.
constexpr uint64_t kLookaheadBytes = 56'000;

// With fewer, thread blocks of one launch crowd onto the same multiprocessors.
constexpr uint32_t kFewestWarps = 8;

constexpr int kMostNeighbours = 4;
constexpr int kReservedBytes = 1024;  // The shared memory that CUDA keeps for each thread block.

// How many rows share a tile and the lanes of its warp, as a power of two. It depends on the format
// and K alone, so a row is summed in the same order whatever else the call computes.
int tile_rows_log2(int spans, int64_t row_bytes, const Tuning& tuning) {
  int log2 = 0;
  for (; log2 < 5; ++log2) {
    const int lanes = 32 >> log2;
    const int64_t doubled_bytes = row_bytes << (log2 + 1);
    const bool half_the_lanes_idle = spans <= lanes / 2;
    const bool some_lanes_idle = 5 * spans < 4 * round_up(spans, lanes);
    const int most_bytes = some_lanes_idle ? 2 * tuning.tile_bytes : tuning.tile_bytes;
    if (!half_the_lanes_idle && doubled_bytes > most_bytes) break;
  }
  return log2;
}

// If most warps would have no row, as with a router, the others take their room, and so wait for
// memory only once. Only floats can, since the sums of blocks depend on where a row is cut.
int piece_bytes(const MatvecPass& pass, const MatvecKernel& kernel, const Tuning& tuning,
                const Card& card) {
  constexpr int kBusyWarps = 4;
  const int64_t rows = int64_t{pass.product.jobs} * pass.product.up.rows * pass.matrices;
  const bool has_few_rows = kernel.has_floats && rows <= kBusyWarps * card.multiprocessors;
  return has_few_rows ? kMatvecMaxWarps / kBusyWarps * tuning.tile_bytes : tuning.tile_bytes;
}

void shape_tiles(MatvecPass& pass, const MatvecKernel& kernel, const Tuning& tuning,
                 const Card& card) {
  const Stack& up = pass.product.up;
  const int spans = ceil_div<int>(pass.columns, kernel.span_values);
  const bool to_the_end = pass.first_column + pass.columns == uint32_t(up.columns);
  pass.first_byte = pass.first_column / kernel.span_values * kernel.span_bytes;
  const int bytes = to_the_end ? up.row_bytes - pass.first_byte : spans * kernel.span_bytes;

  // Parts of rows do not lie together, so they cannot share a tile.
  const int log2 = bytes == up.row_bytes ? tile_rows_log2(spans, up.row_bytes, tuning) : 0;
  pass.tile_rows_log2 = log2;
  pass.row_groups = ceil_div(up.rows, 1 << log2);
  pass.group_bytes = up.row_bytes << log2;

  // A long row is cut into even pieces, each of whole rounds in which every lane takes a span.
  const int rounds = ceil_div(spans, 32);
  const int most_rounds =
      std::max(1, piece_bytes(pass, kernel, tuning, card) / (32 * kernel.span_bytes));
  pass.piece_spans = log2 ? spans : 32 * ceil_div(rounds, ceil_div(rounds, most_rounds));
  pass.pieces = ceil_div<int>(spans, pass.piece_spans);
  pass.piece_bytes = pass.pieces > 1 ? pass.piece_spans * kernel.span_bytes : bytes << log2;
  pass.last_piece_bytes = (bytes << log2) - (pass.pieces - 1) * pass.piece_bytes;

  // Room for a misaligned start, and for reading a last span that is only partly in the row.
  const int overhang = spans * kernel.span_bytes - bytes + 7;
  pass.slot_bytes = round_up<int>(15 + pass.piece_bytes + overhang, 128);
}

struct Slicing {
  int slices;      // Thread blocks for each batch,
  int neighbours;  // and on a multiprocessor at once.
};

// More blocks per batch leave fewer multiprocessors idle in the last wave, but each has to start.
// Blocks that share a multiprocessor start together, but each stages its own activations.
Slicing slice_batches(const MatvecPass& pass, int64_t batches, int most_neighbours,
                      const Card& card, const Tuning& tuning) {
  const Stack& up = pass.product.up;
  const double batch_bytes = double(up.rows) * up.row_bytes * pass.matrices;
  Slicing best{};
  double least = INFINITY;
  for (int neighbours = 1; neighbours <= most_neighbours; neighbours *= 2) {
    const int64_t wave = card.multiprocessors * neighbours;
    const double start =
        tuning.start_bytes + (neighbours - 1.0) * tuning.column_bytes * pass.columns;
    for (int waves = 1; waves <= 8; ++waves) {
      const int slices = std::clamp<int64_t>(waves * wave / batches, 1, pass.row_groups);
      const double cost =
          ceil_div(batches * slices, wave) * (start + neighbours * batch_bytes / slices);
      if (cost < least) least = cost, best = {slices, neighbours};
    }
  }
  return best;
}

// Those that have rows to multiply or columns to stage. More would only keep other kernels out.
int useful_warps(const MatvecPass& pass) {
  return std::max<uint32_t>({ceil_div(pass.row_groups, pass.slices),
                             ceil_div<uint32_t>(pass.columns, kSquaredColumns), kFewestWarps});
}

int shared_bytes(const MatvecPass& pass, int warps) {
  return pass.slots_offset + warps * pass.stages * pass.slot_bytes;
}

// All but the slices, for a thread block that has its multiprocessor to itself.
MatvecLaunch lay_out(const Product& product, int first_column, int columns,
                     const MatvecKernel& kernel, const Card& card) {
  const Tuning& tuning = tuning_of(kernel, card);
  const Stack &up = product.up, &gate = product.gate;
  MatvecPass pass{.weights = {gate.data ? gate.data : up.data, up.data},
                  .matrix_bytes = uint64_t(up.pitch_rows) * up.row_bytes,
                  .buffer_bytes = uint64_t(up.spanned_rows()) * up.row_bytes,
                  .matrices = gate.data ? 2u : 1u,
                  .set_batches = ceil_div<uint32_t>(product.set_size.count, kernel.tokens),
                  .token_spans = uint32_t(ceil_div(round_up(columns, 8), kernel.span_values)),
                  .first_column = static_cast<uint32_t>(first_column),
                  .columns = static_cast<uint32_t>(columns),
                  .bulk_copies = card.path == Path::kHopper,
                  .product = product};
  shape_tiles(pass, kernel, tuning, card);

  const int staged_spans = kernel.tokens * pass.token_spans;
  pass.slots_offset =
      round_up(kMatvecHeadBytes + kernel.grid_bytes + staged_spans * kernel.staged_span_bytes, 128);
  const int slots = (card.shared_bytes - pass.slots_offset) / pass.slot_bytes;
  const int warps = std::min(kMatvecMaxWarps, slots);
  const int wanted_stages = tuning.bytes_in_flight / pass.piece_bytes;
  pass.stages = std::clamp(std::min(wanted_stages, slots / warps), 1, kMatvecMaxStages);
  return {pass, warps, shared_bytes(pass, warps)};
}

// As read by all its batches together.
double weight_bytes(const Product& product, int tokens) {
  return double(batches_of(product, tokens)) * product.up.rows * product.up.row_bytes *
         (product.gate.data ? 2 : 1);
}

bool is_small(double bytes, const Card& card) {
  return bytes <= kSmallBytes * card.multiprocessors;
}

// Loads of weights delay all later loads, and even the end of the previous kernel. So a small
// product requests all its weights before it waits for that kernel, and a large one requests none.
void schedule_fetches(MatvecPass& pass, Start start, bool small) {
  pass.start = start;
  pass.stages_ahead = start == Start::kReadAhead && !small ? 0 : pass.stages;
}

// Memory is idle around a small product, so it prefetches ranges from all over the next product's
// weights. That product then mixes L2 hits with misses, which keeps memory busy from its start.
Lookahead plan_lookahead(const Product* next, uint32_t warps, const Card& card) {
  if (!next || next->ids || card.path != Path::kHopper) return {};
  const auto each = [&](uint64_t bytes) -> uint32_t {
    return std::min<uint64_t>(bytes / warps, INT32_MAX) / 16 * 16;
  };
  const uint32_t pitch = each(uint64_t(next->up.rows) * next->up.row_bytes);
  return {next->up.data, pitch, std::min(pitch, each(kLookaheadBytes * card.multiprocessors))};
}

}  // namespace

uint32_t batches_of(const Product& product, int tokens) {
  const uint32_t set_size = product.set_size.count;
  return product.jobs / set_size * ceil_div<uint32_t>(set_size, tokens);
}

int columns_per_pass(int columns, const MatvecKernel& kernel, const Card& card) {
  constexpr int kAlignment = 256;  // Whole spans, and whole scale tiles.
  const int most =
      card.shared_bytes / 2 / (kernel.tokens * kernel.staged_span_bytes) * kernel.span_values;
  const int passes = ceil_div(columns, most / kAlignment * kAlignment);
  return round_up(ceil_div(columns, passes), kAlignment);
}

MatvecLaunch plan_matvec(const Product& product, int first_column, int columns,
                         const MatvecKernel& kernel, Surroundings around, const Card& card) {
  const bool small = is_small(weight_bytes(product, kernel.tokens), card);
  auto [pass, warps, alone] = lay_out(product, first_column, columns, kernel, card);
  int most = warps == kMatvecMaxWarps ? kMostNeighbours : 1;
  while (most > 1 && most * (shared_bytes(pass, warps / most) + kReservedBytes) > card.shared_bytes)
    most /= 2;
  const uint32_t batches = batches_of(product, kernel.tokens);
  const auto [slices, neighbours] =
      slice_batches(pass, batches, most, card, tuning_of(kernel, card));
  pass.slices = slices;
  warps = neighbours > 1 ? warps / neighbours : std::min(warps, useful_warps(pass));
  // A warp that has only a gate's tile and up's would otherwise wait for memory twice.
  const bool has_two_tiles =
      ceil_div(pass.row_groups, pass.slices * warps) == 1 && pass.matrices * pass.pieces == 2;
  if (has_two_tiles &&
      neighbours * (2 * shared_bytes(pass, warps) + kReservedBytes) <= card.shared_bytes)
    pass.stages = 2;

  schedule_fetches(pass, around.start, small);
  if (small && batches == 1) pass.lookahead = plan_lookahead(around.next, slices * warps, card);
  // Memory would stand idle while the activations are rounded.
  if (around.is_rounded) pass.stages_ahead = std::max(pass.stages_ahead, 1u);
  return {pass, warps, shared_bytes(pass, warps)};
}

JointLaunch plan_joint_matvec(std::span<const Product> products, int tokens, Surroundings around,
                              const Card& card) {
  const auto kernel_of = [&](const Product& own) {
    return matvec_kernel(own.up.type, false, tokens);
  };
  const auto bytes_of = [&](const Product& own) {
    return weight_bytes(own, kernel_of(own).tokens);
  };
  // Thread blocks start in order, so those with the longest rows go first. Before them come
  // products of many batches, which cannot use every count of thread blocks.
  std::vector<Product> ordered(products.begin(), products.end());
  std::ranges::stable_sort(ordered, std::greater(), [&](const Product& own) {
    return std::pair(batches_of(own, kernel_of(own).tokens), own.up.row_bytes);
  });
  double bytes_left = 0;
  for (const Product& product : ordered) bytes_left += bytes_of(product);
  const bool small = is_small(bytes_left, card);

  JointPasses joint{};
  std::ranges::fill(joint.first_blocks, UINT32_MAX);
  int blocks = 0, warps = kMatvecMaxWarps, useful = 1, bytes = 0;
  for (size_t i = 0; i < ordered.size(); ++i) {
    const Product& product = ordered[i];
    const MatvecLaunch own = lay_out(product, 0, product.up.columns, kernel_of(product), card);
    MatvecPass& pass = joint.passes[i] = own.pass;
    const int batches = batches_of(product, kernel_of(product).tokens);
    const int fair_blocks =
        std::round((card.multiprocessors - blocks) * bytes_of(product) / bytes_left);
    joint.slices[i] = pass.slices = std::clamp<int>(fair_blocks / batches, 1, pass.row_groups);
    joint.first_blocks[i] = blocks;
    blocks += batches * pass.slices, bytes_left -= bytes_of(product);
    warps = std::min(warps, own.warps), useful = std::max(useful, useful_warps(pass));
  }
  warps = std::min(warps, useful);

  Lookahead ahead = plan_lookahead(small ? around.next : nullptr, blocks * warps, card);
  for (MatvecPass& pass : std::span(joint.passes, ordered.size())) {
    schedule_fetches(pass, around.start, small);
    bytes = std::max(bytes, shared_bytes(pass, warps));
    pass.lookahead = ahead;
    ahead.data += uint64_t{pass.slices} * warps * ahead.pitch;
  }
  // The shares of Q, K and V take equally long, unless two get the same multiprocessor.
  if (!ordered[0].ids) bytes = std::max(bytes, card.shared_bytes / 2 + kReservedBytes);
  return {joint, {dim3(blocks), 32 * warps, bytes, around.start != Start::kInTurn}};
}

}  // namespace jaxggml::cuda
