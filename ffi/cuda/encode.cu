// quantize and set_rows on CUDA. A group of eight threads encodes each piece (32 values) of a row.
#include <numeric>
#include <tuple>

#include "cuda/card.h"
#include "cuda/ptx.cuh"
#include "formats/list.h"
#include "formats/piece.h"

namespace jaxggml::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kEncoderGroups = kThreads / EncoderGroup::kSize;

// For lists up to this long, a group scans the later ids for a repeat, which saves two launches.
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
  FastDivisor batches;  // Of one row.
};

// Unlike cudaMemsetAsync, a kernel can be followed by a programmatic dependent launch.
__global__ void __launch_bounds__(kThreads) clear_repeats(const Workspace workspace) {
  ptx::let_next_kernel_start();
  const size_t i = size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (i >= workspace.bytes / sizeof(uint4)) return;
  reinterpret_cast<uint4*>(workspace.data)[i] = {~0u, ~0u, ~0u, ~0u};
}

// Whatever the order of the threads, each entry but the last of its id loses exactly once.
__global__ void __launch_bounds__(kThreads) find_repeats(const __grid_constant__ Arguments a) {
  ptx::let_next_kernel_start();
  const uint32_t entry = blockIdx.x * kThreads + threadIdx.x;
  const int32_t id = entry < a.lists * a.writes.count ? a.ids[entry] : -1;
  ptx::wait_for_previous_kernel();
  if (!a.in_range(id)) return;
  const int unused_bits = 32 - a.repeats.slots_log2;
  uint32_t* table =
      a.repeats.tables + (size_t{a.writes.divmod(entry).quotient} << a.repeats.slots_log2);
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
  if (a.repeats.kept) {
    ptx::wait_for_previous_kernel();
    return !a.repeats.kept[write.entry];
  }
  int found = 0;
  for (uint32_t i = 1 + EncoderGroup::rank(); i <= write.later; i += EncoderGroup::kSize) {
    found |= a.ids[write.entry + i] == id;
  }
  return EncoderGroup::fold(found, [](int left, int right) { return left | right; });
}

// A group takes a batch of kPieces consecutive pieces of a row. If kPieces > 1, all must be whole.
template <Encodable F, int kPieces>
__global__ void __launch_bounds__(kThreads) encode_pieces(const __grid_constant__ Arguments a) {
  const uint32_t item = blockIdx.x * kEncoderGroups + threadIdx.x / EncoderGroup::kSize;
  if (item >= a.count * a.batches.count) return;
  const FastDivisor::Result position = a.batches.divmod(item);
  const uint32_t row = position.quotient, first = position.remainder * kPieces;
  const Encoding::Write write = a.write_of(row);
  // The id and the values are asked for together, so that their latencies overlap.
  const int32_t id = a.ids ? a.ids[write.entry] : 0;
  const int size = kPieces == 1 ? size_of_piece<F>(a, first) : kRunValues;
  Fragment fragments[kPieces];
  a.x.specialize([&](InputFloats x) {
#pragma unroll
    for (int i = 0; i < kPieces; ++i) fragments[i] = read_piece(a, x, row, first + i, size);
  });
  if (a.ids && (is_repeated_later(a, write, id) || !a.in_range(id))) return;
  const uint32_t target = a.ids ? a.target_of(write, id) : row;
  uint8_t* out = piece_at<F>(a, target, first);
  if constexpr (kPieces == 1) {
    write_piece<F>(a, fragments[0], target, first, size, out);
  } else {
    // Stores of single bytes are slow in the L2 cache, so a batch gathers in shared memory first.
    constexpr int kBytes = kPieces * kPieceBytes<F>, kUnitBytes = std::gcd(kBytes, 16);
    using Unit = std::tuple_element_t<std::countr_zero(unsigned{kUnitBytes}) - 1,
                                      std::tuple<uint16_t, uint32_t, uint2, uint4>>;
    __shared__ Unit batches[kEncoderGroups][kBytes / kUnitBytes];
    Unit* batch = batches[threadIdx.x / EncoderGroup::kSize];
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      write_piece<F>(a, fragments[i], target, first + i, size,
                     reinterpret_cast<uint8_t*>(batch) + i * kPieceBytes<F>);
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < ceil_div(kBytes / kUnitBytes, EncoderGroup::kSize); ++i) {
      const int unit = i * EncoderGroup::kSize + EncoderGroup::rank();
      if (unit < kBytes / kUnitBytes) reinterpret_cast<Unit*>(out)[unit] = batch[unit];
    }
  }
}

void launch_search(Arguments& a, Workspace workspace, bool early, cudaStream_t stream) {
  const int slots_log2 = Repeats::slots_log2_for(a.writes.count);
  auto* tables = reinterpret_cast<uint32_t*>(workspace.data);
  a.repeats = {tables, reinterpret_cast<uint8_t*>(tables + (size_t{a.lists} << slots_log2)),
               slots_log2};
  launch(reinterpret_cast<const void*>(clear_repeats),
         {ceil_div(workspace.bytes, kThreads * sizeof(uint4)), kThreads}, stream, workspace);
  launch(reinterpret_cast<const void*>(find_repeats),
         {.grid = ceil_div<uint32_t>(a.lists * a.writes.count, kThreads),
          .threads = kThreads,
          .early = early},
         stream, a);
}

}  // namespace

size_t encode_workspace(size_t lists, size_t writes) {
  if (writes <= kMostScannedWrites) return 0;
  return round_up(lists * ((sizeof(uint32_t) << Repeats::slots_log2_for(writes)) + writes),
                  sizeof(uint4));
}

void encode(const Encoding& encoding, Workspace workspace, Path path, cudaStream_t stream) {
  const Card card = Card::current(path);
  require_aligned({encoding.out, workspace.data});
  Arguments arguments{encoding};
  const size_t bytes = encode_workspace(encoding.lists, encoding.writes.count);
  const bool early = bytes && card.path == Path::kHopper;
  if (bytes) {
    require_workspace(workspace.bytes >= bytes);
    launch_search(arguments, {workspace.data, bytes}, early, stream);
  }
  // Once the GPU is full, batches of pieces amortize the address arithmetic and widen the stores.
  const uint32_t pieces = encoding.pieces.count;
  const bool many =
      encoding.count * pieces > uint32_t(card.multiprocessors) * 1024 / EncoderGroup::kSize;
  const uint32_t batch = many && encoding.columns % kRunValues == 0 ? std::gcd(pieces, 4u) : 1;
  arguments.batches = pieces / batch;
  visit_format(encoding.type, [&]<class F>(F) {
    if constexpr (Encodable<F>) {
      const auto kernel = batch == 1   ? encode_pieces<F, 1>
                          : batch == 2 ? encode_pieces<F, 2>
                                       : encode_pieces<F, 4>;
      const dim3 grid(ceil_div<uint32_t>(encoding.count * arguments.batches.count, kEncoderGroups));
      launch(reinterpret_cast<const void*>(kernel),
             {.grid = grid, .threads = kThreads, .early = early}, stream, arguments);
    }
  });
}

}  // namespace jaxggml::cuda
