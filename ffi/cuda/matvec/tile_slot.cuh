// A warp's slot in shared memory, through which its tiles pass. The warp takes a whole tile into
// registers and then requests the next, so one slot is enough to keep memory busy. Warps never wait
// for each other, so a slow tile holds up only the warp that needs it.
#pragma once

#include "cuda/matvec/slice.cuh"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {

// By 16 lanes that have the same arguments, from an aligned start.
JAXGGML_FN void copy_chunks(uint32_t to, const uint8_t* from, uint32_t bytes) {
  uint32_t at = threadIdx.x % 32 / 2 * 16;
#pragma unroll 3
  for (; at + 16 <= bytes; at += 16 * 16) ptx::copy_16(to + at, from + at);
  if (at < bytes) ptx::copy_16(to + at, from + at, bytes - at);
  ptx::commit_copies();
}

// A lane's span of a tile.
struct SpanPlace {
  static constexpr uint32_t kNone = ~0u;

  uint32_t offset;  // In shared memory.
  uint32_t index;   // In its row, or kNone.
};

// Neighbouring lanes take the same span of the two halves, and so share one read of activations.
// With kBulk the TMA fetches, and otherwise `cp.async` does.
template <bool kBulk>
class TileSlot {
 public:
  JAXGGML_FN TileSlot(const MatvecPass& pass, uint32_t warp, uint8_t* shared)
      : pass_(pass),
        shared_(ptx::shared_address(shared)),
        half_(pass.slots_offset + (2 * warp + threadIdx.x % 2) * pass.half_slot_bytes),
        barrier_(shared_ + 8 * warp) {
    if (kBulk && ptx::elect_one()) ptx::init_barrier(barrier_, 2), ptx::publish_barriers();
    __syncwarp();
  }

  // This comes apart from the constructor, since an expert's id is known only later.
  JAXGGML_FN void choose(uint32_t matrix, const Slice& slice) {
    first_row_ = uint64_t{matrix} * uint32_t(pass_.product.up.pitch_rows) +
                 (slice.first_row + threadIdx.x % 2 * pass_.second_half);
  }

  // All that it takes to fetch a tile, whichever matrix of the stack it is from.
  struct Tile {
    const uint8_t* data;
    uint32_t row_bytes;
    uint32_t skipped_rows;  // Those of other slices.
    uint32_t first;         // Counting only the bytes of one half of this slice.
    uint32_t bytes;         // Of each half.
    SpanPlace own;          // From `first`.
  };

  // Tiles are numbered through the pass's matrices.
  JAXGGML_FN Tile locate(uint32_t number, const Slice& slice) const {
    const bool is_second = number >= slice.tiles;
    const MatvecWeights& weights = pass_.weights[is_second];
    const uint32_t tile = is_second ? number - slice.tiles : number,
                   band = pass_.band_tiles.divmod(tile).quotient;
    const uint32_t end = min((band + 1) * pass_.band_pairs.count, slice.pairs);
    const auto [row, index] = pass_.row_spans.divmod(span_of(tile));
    const uint32_t own = row * weights.row_bytes + index * weights.span_bytes + weights.first_byte;
    const uint32_t first = __shfl_sync(~0u, own, 0);
    const uint32_t bytes =
        min(kHalfTileSpans * weights.span_bytes, end * weights.row_bytes - first);
    const bool exists = row < end && index < pass_.spans;
    return {weights.data,
            weights.row_bytes,
            band * pass_.skipped_pairs,
            first,
            bytes,
            {exists ? own - first : 0, exists ? index : SpanPlace::kNone}};
  }

  // Once all lanes have read the last tile.
  JAXGGML_FN void fetch(const Tile& tile) {
    const uint8_t* from =
        tile.data + (first_row_ + tile.skipped_rows) * tile.row_bytes + tile.first;
    // Copies move aligned chunks of 16 bytes, so they take a little of the tile before along.
    const uint32_t misalignment = reinterpret_cast<uintptr_t>(from) % 16;
    place_ = {half_ + misalignment + tile.own.offset, tile.own.index};
    __syncwarp();
    const uint32_t to = shared_ + half_, bytes = misalignment + tile.bytes;
    from -= misalignment;
    if (!kBulk) return copy_chunks(to, from, bytes);
    if (threadIdx.x % 32 >= 2) return;
    const uint32_t whole = (bytes + (pass_.ends_in_chunk ? 0 : 15)) / 16 * 16;
    ptx::expect_bytes(barrier_, whole);
    if (whole) ptx::bulk_copy(to, from, whole, barrier_, ptx::cache_policy(/*read_once=*/true));
    if (whole < bytes) [[unlikely]]
      ptx::copy_16(to + whole, from + whole, bytes - whole), ptx::commit_copies();
  }

  // Where a lane's span of a tile is among those of its half, with the rows' padding.
  JAXGGML_FN static uint32_t span_of(uint32_t tile) {
    return tile * kHalfTileSpans + threadIdx.x % 32 / 2;
  }

  JAXGGML_FN SpanPlace wait() {
    if (kBulk) ptx::wait_for_barrier(barrier_, phase_), phase_ ^= 1;
    if (!kBulk || pass_.ends_in_chunk) ptx::wait_for_copies<0>(), __syncwarp();
    return place_;
  }

 private:
  const MatvecPass& pass_;
  const uint32_t shared_;
  const uint32_t half_;  // The offset of the lane's own.
  const uint32_t barrier_;
  uint64_t first_row_;  // Of that half, through the whole stack.
  uint32_t phase_ = 0;
  SpanPlace place_;
};

}  // namespace jaxggml::cuda
