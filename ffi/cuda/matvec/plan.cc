#include "cuda/matvec/plan.h"

#include <algorithm>
#include <cmath>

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

void shape_tiles(MatvecPass& pass, const MatvecKernel& kernel, const Tuning& tuning) {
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
  const int most_rounds = std::max(1, tuning.tile_bytes / (32 * kernel.span_bytes));
  pass.piece_spans = log2 ? spans : 32 * ceil_div(rounds, ceil_div(rounds, most_rounds));
  pass.pieces = ceil_div<int>(spans, pass.piece_spans);
  pass.piece_bytes = pass.pieces > 1 ? pass.piece_spans * kernel.span_bytes : bytes << log2;
  pass.last_piece_bytes = (bytes << log2) - (pass.pieces - 1) * pass.piece_bytes;

  // Room for a misaligned start, and for reading a last span that is only partly in the row.
  const int overhang = spans * kernel.span_bytes - bytes + 7;
  pass.slot_bytes = round_up<int>(15 + pass.piece_bytes + overhang, 128);
}

struct Slicing {
  int slices;      // Thread blocks for each job,
  int neighbours;  // and on a multiprocessor at once.
};

// More blocks per job leave fewer multiprocessors idle in the last wave, but each has to start.
// Blocks that share a multiprocessor start together, but each stages its own activations.
Slicing slice_jobs(const MatvecPass& pass, int most_neighbours, const Card& card,
                   const Tuning& tuning) {
  const Stack& up = pass.product.up;
  const int64_t jobs = pass.product.jobs;
  const double job_bytes = double(up.rows) * up.row_bytes * pass.matrices;
  Slicing best{};
  double least = INFINITY;
  for (int neighbours = 1; neighbours <= most_neighbours; neighbours *= 2) {
    const int64_t wave = card.multiprocessors * neighbours;
    const double start =
        tuning.start_bytes + (neighbours - 1.0) * tuning.column_bytes * pass.columns;
    for (int waves = 1; waves <= 8; ++waves) {
      const int slices = std::clamp<int64_t>(waves * wave / jobs, 1, pass.row_groups);
      const double cost = ceil_div(jobs * slices, wave) * (start + neighbours * job_bytes / slices);
      if (cost < least) least = cost, best = {slices, neighbours};
    }
  }
  return best;
}

}  // namespace

int columns_per_pass(int columns, const MatvecKernel& kernel, const Card& card) {
  constexpr int kAlignment = 256;  // Whole spans, and whole scale tiles.
  const int most = card.shared_bytes / 2 / kernel.staged_span_bytes * kernel.span_values;
  const int passes = ceil_div(columns, most / kAlignment * kAlignment);
  return round_up(ceil_div(columns, passes), kAlignment);
}

MatvecLaunch plan_matvec(const Product& product, int first_column, int columns,
                         const MatvecKernel& kernel, const Card& card) {
  const Tuning& tuning = card.path == Path::kHopper ? kHopper : kAmpere;
  const Stack &up = product.up, &gate = product.gate;
  MatvecPass pass{.weights = {gate.data ? gate.data : up.data, up.data},
                  .matrix_bytes = uint64_t(up.pitch_rows) * up.row_bytes,
                  .buffer_bytes = uint64_t(up.spanned_rows()) * up.row_bytes,
                  .matrices = gate.data ? 2u : 1u,
                  .first_column = static_cast<uint32_t>(first_column),
                  .columns = static_cast<uint32_t>(columns),
                  .bulk_copies = card.path == Path::kHopper,
                  .product = product};
  shape_tiles(pass, kernel, tuning);

  const int staged_spans = ceil_div(round_up(columns, 8), kernel.span_values);
  pass.slots_offset = round_up(
      kMatvecBarrierBytes + kernel.grid_bytes + staged_spans * kernel.staged_span_bytes, 128);
  const int slots = (card.shared_bytes - pass.slots_offset) / pass.slot_bytes;
  const int warps = std::min(kMatvecMaxWarps, slots);
  const int wanted_stages = tuning.bytes_in_flight / pass.piece_bytes;
  pass.stages = std::clamp(std::min(wanted_stages, slots / warps), 1, kMatvecMaxStages);

  const auto shared_bytes = [&](int neighbours) -> int {
    return pass.slots_offset + warps / neighbours * pass.stages * pass.slot_bytes;
  };
  int most = warps == kMatvecMaxWarps ? kMostNeighbours : 1;
  while (most > 1 && most * (shared_bytes(most) + kReservedBytes) > card.shared_bytes) most /= 2;
  const auto [slices, neighbours] = slice_jobs(pass, most, card, tuning);
  return {pass, slices, warps / neighbours, shared_bytes(neighbours)};
}

}  // namespace jaxggml::cuda
