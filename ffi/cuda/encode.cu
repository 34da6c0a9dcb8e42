// quantize and set_rows. A team of threads encodes each piece of a row.
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "formats/list.h"
#include "formats/piece.h"

namespace jaxggml::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kTeams = kThreads / Team::kSize;

// Up to here, a team looks through the later ids itself, which saves two launches.
constexpr size_t kMostScannedWrites = 128;

// Longer lists each get a hash table, at most half full, of the last entry that has each id.
struct Repeats {
  static constexpr uint32_t kEmpty = ~0u;

  uint32_t* tables = nullptr;
  uint8_t* kept = nullptr;  // For each entry. Zero if a later one has its id.
  int slots_log2 = 0;

  static int slots_log2_for(size_t writes) { return std::bit_width(2 * writes - 1); }
};

struct Arguments : Encoding {
  Repeats repeats;
};

// Whatever the order of the threads, each entry but the last of its id loses exactly once.
__global__ void __launch_bounds__(kThreads) find_repeats(const __grid_constant__ Arguments a) {
  const uint32_t entry = blockIdx.x * kThreads + threadIdx.x;
  if (entry >= a.lists * a.writes.count || !a.in_range(a.ids[entry])) return;
  const int32_t id = a.ids[entry];
  const int unused_bits = 32 - a.repeats.slots_log2;
  uint32_t* table = a.repeats.tables + (size_t{a.writes.split(entry).high} << a.repeats.slots_log2);
  // Folding the high bits in between two products scatters ids at any stride.
  uint32_t hash = id * 0x9E3779B1u;
  for (hash = (hash ^ hash >> 15) * 0x9E3779B1u;; hash += 1u << unused_bits) {
    uint32_t* slot = table + (hash >> unused_bits);
    const uint32_t holder = atomicCAS(slot, Repeats::kEmpty, entry);
    if (holder == Repeats::kEmpty) return;
    if (a.ids[holder] == id) {
      a.repeats.kept[min(atomicMax(slot, entry), entry)] = 0;
      return;
    }
  }
}

JAXGGML_FN bool is_repeated_later(const Arguments& a, Encoding::Write write, int32_t id) {
  if (a.writes.count == 1) return false;
  if (a.repeats.kept) return !a.repeats.kept[write.entry];
  int found = 0;
  for (uint32_t i = 1 + Team::rank(); i <= write.later; i += Team::kSize) {
    found |= a.ids[write.entry + i] == id;
  }
  return Team::fold(found, [](int left, int right) { return left | right; });
}

template <Encodable F>
__global__ void __launch_bounds__(kThreads) encode_pieces(const __grid_constant__ Arguments a) {
  const uint32_t item = blockIdx.x * kTeams + threadIdx.x / Team::kSize;
  if (item >= a.count * a.pieces.count) return;
  const auto [row, index] = a.pieces.split(item);
  const Encoding::Write write = a.write_of(row);
  // The id and the values are asked for together, so that their latencies overlap.
  const int32_t id = a.ids ? a.ids[write.entry] : 0;
  Piece<F> piece(a, row, index);
  if (a.ids && (is_repeated_later(a, write, id) || !a.in_range(id))) return;
  piece.write_to(a.ids ? a.target_of(write, id) : row);
}

}  // namespace

size_t encode_workspace(size_t lists, size_t writes) {
  if (writes <= kMostScannedWrites) return 0;
  return lists * ((sizeof(uint32_t) << Repeats::slots_log2_for(writes)) + writes);
}

void encode(const Encoding& encoding, Workspace workspace, cudaStream_t stream) {
  Arguments arguments{encoding};
  if (const size_t bytes = encode_workspace(encoding.lists, encoding.writes.count)) {
    require_workspace(workspace.bytes >= bytes);
    const uint32_t entries = encoding.lists * encoding.writes.count;
    arguments.repeats = {reinterpret_cast<uint32_t*>(workspace.data),
                         workspace.data + bytes - entries,
                         Repeats::slots_log2_for(encoding.writes.count)};
    check(cudaMemsetAsync(workspace.data, 0xFF, bytes, stream), "clearing the workspace");
    launch(reinterpret_cast<const void*>(find_repeats),
           {ceil_div<uint32_t>(entries, kThreads), kThreads}, stream, arguments);
  }
  visit_format(encoding.type, [&]<class F>(F) {
    if constexpr (Encodable<F>) {
      const dim3 grid(ceil_div<uint32_t>(encoding.count * encoding.pieces.count, kTeams));
      launch(reinterpret_cast<const void*>(encode_pieces<F>), {grid, kThreads}, stream, arguments);
    }
  });
}

}  // namespace jaxggml::cuda
