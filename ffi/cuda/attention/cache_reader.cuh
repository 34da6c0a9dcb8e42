// A warp's way from the cache to a tile of floats.
#pragma once

#include "cuda/attention/pass.h"
#include "cuda/attention/unpack.cuh"

namespace jaxggml::cuda {

// Reads one head's keys or values, kStep positions at a time, and unpacks them to `Out`.
//
// A head's rows lie between the other heads', and start at any byte. So the copies move the aligned
// chunks that cover a row, and it keeps its misalignment in the slot.
template <int kStep, class Out>
class CacheReader {
 public:
  static constexpr uint32_t kColumns = kUnpackedValues / kStep;  // Of a tile.

  JAXGGML_FN CacheReader(const Stack& stack, const CacheSlot& slot, const WarpArea& layout,
                         uint32_t area, uint32_t head)
      : stack_(stack), slot_(slot), layout_(layout), area_(area), head_(head) {}

  JAXGGML_FN uint32_t columns() const { return stack_.columns; }
  JAXGGML_FN bool is_half() const { return slot_.type == Factors::kHalf; }

  // Starts to copy the step at `cell`, which counts positions through all sequences. Those that
  // the query does not see may hold anything.
  JAXGGML_FN void fetch(uint32_t cell) const {
    const uint32_t lane = threadIdx.x % 32;
    // The last chunk of a row may reach up to 30 bytes past it.
    if (cell + kStep + 30 <= uint32_t(stack_.count)) [[likely]] {
      copy_rows(cell, [](uint32_t to, const uint8_t* from) { ptx::copy_16(to, from); });
    } else {
      const uint8_t* end = stack_.row(stack_.count, 0);
      copy_rows(cell, [&](uint32_t to, const uint8_t* from) {
        ptx::copy_16(to, from < end ? from : stack_.data, std::clamp<int64_t>(end - from, 0, 16));
      });
    }
    if (stack_.scale.data && lane < kStep) {
      const float* factors = stack_.scale.at(min(cell + lane, stack_.count - 1), head_);
#pragma unroll 1
      for (int32_t i = 0; i < stack_.scale.columns; ++i) {
        ptx::copy_4(shared_address_of(factor_at(i)), factors + i);
      }
    }
  }

  // The columns from `first` on of the step at `cell`, which has arrived. Valid until the next call.
  JAXGGML_FN Tile tile(uint32_t cell, uint32_t first) const {
    if (slot_.in_place) return {area_ + slot_.offset + 2 * first, slot_.pitch};
    const Tile tile{area_ + layout_.unpacked, padded_pitch(kColumns * sizeof(Out))};
    const uint32_t row = threadIdx.x % kStep, skipped = threadIdx.x % 32 / kStep * 64;
    const uint32_t column = first + skipped;
    __syncwarp();
    if (column < columns()) {
      const uint32_t shift = ((cell + row) * stack_.rows + head_) * stack_.row_bytes % 16;
      const uint32_t scale_tile = min(column >> kScaleTileLog2, stack_.scale.columns - 1);
      const float factor = stack_.scale.data ? shared_at<float>(factor_at(scale_tile)) : 1;
      unpack_piece<Out>(stack_.type, area_ + slot_.offset + row * slot_.pitch + shift, column,
                        columns(), factor, tile.offset + row * tile.pitch + skipped * sizeof(Out));
    }
    __syncwarp();
    return tile;
  }

  // See `scrub`.
  JAXGGML_FN uint32_t scrub_tile(Tile tile, uint32_t first) const {
    const uint32_t exponents = sizeof(Out) == 4 ? 0x7F800000 : is_half() ? 0x7C007C00 : 0x7F807F80;
    return scrub<kStep>(tile, columns_from(first) * sizeof(Out), exponents);
  }

  // Of the tile that starts at `first`, with the zeros that follow the row.
  JAXGGML_FN uint32_t columns_from(uint32_t first) const {
    return min(round_up(columns(), 16u) - first, uint32_t{kColumns});
  }

 private:
  JAXGGML_FN uint32_t factor_at(uint32_t scale_tile) const {
    return area_ + slot_.factors + (scale_tile * kStep + threadIdx.x % kStep) * sizeof(float);
  }

  JAXGGML_FN void copy_rows(uint32_t cell, auto copy) const {
    const auto [first_row, first_chunk] = slot_.row_lanes.split(threadIdx.x % 32);
    if (first_row >= slot_.rows_at_once) return;
    const uint64_t stride = uint64_t(stack_.row_bytes) * (stack_.rows * slot_.rows_at_once);
    const uint32_t slot = shared_address_of(area_ + slot_.offset), end = slot + kStep * slot_.pitch;
#pragma unroll 1
    for (uint32_t chunk = first_chunk; chunk < slot_.chunks; chunk += 32) {
      auto from = reinterpret_cast<uintptr_t>(stack_.row(cell + first_row, head_)) + 16 * chunk;
      uint32_t to = slot + first_row * slot_.pitch + 16 * chunk;
#pragma unroll 1
      do {
        copy(to, reinterpret_cast<const uint8_t*>(from & ~uintptr_t{15}));
        from += stride;
        to += slot_.rows_at_once * slot_.pitch;
      } while (to < end);
    }
  }

  const Stack& stack_;
  const CacheSlot& slot_;
  const WarpArea& layout_;
  const uint32_t area_, head_;
};

}  // namespace jaxggml::cuda
