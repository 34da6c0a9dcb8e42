// Lets a warp fetch keys or values from the cache, and unpack them to a tile of floats.
#pragma once

#include "cuda/attention/copiers.cuh"
#include "cuda/attention/unpack.cuh"

namespace jaxggml::cuda {

// Reads kStep positions at a time, and unpacks them to `Out`.
template <int kStep, class Out, class Copier>
class CacheReader {
 public:
  static constexpr uint32_t kColumns = kUnpackedValues / kStep;  // Of a tile.

  JAXGGML_FN CacheReader(const Source& source, const Copier& copier, uint32_t unpacked)
      : source_(source), copier_(copier), unpacked_(source.area + unpacked) {
    const CacheSlot& slot = source.slot;
    const uint32_t lane = threadIdx.x % 32;
    piece_ = has_fragments() ? start_of(lane / 4) + lane % 4 * (slot.piece_bytes / 2)
                             : start_of(own_row()) + own_piece() * slot.piece_bytes;
    pin(piece_);
  }

  JAXGGML_FN uint32_t columns() const { return source_.stack.columns; }
  JAXGGML_FN bool is_half() const { return source_.slot.type == Factors::kHalf; }
  JAXGGML_FN bool has_fragments() const { return source_.slot.route == Route::kFragments; }

  JAXGGML_FN void fetch(uint32_t step) const {
    __syncwarp();
    copier_.start(source_, step);
    if (scale().data) fetch_factors(step);
    ptx::commit_copies();
  }

  JAXGGML_FN void wait() {
    copier_.wait();
    ptx::wait_for_copies<0>();
    __syncwarp();
  }

  // The columns from `first` on of the step that has arrived. Valid until the next call.
  JAXGGML_FN Tile tile(uint32_t first) const {
    const CacheSlot& slot = source_.slot;
    if (slot.route == Route::kInPlace) return {source_.slot_start() + 2 * first, slot.pitch};
    const Tile tile{unpacked_, padded_pitch(kColumns * sizeof(Out))};
    const uint32_t skipped = own_piece() * kPieceValues, column = first + skipped;
    __syncwarp();
    if (column < columns()) {
      unpack_piece<Out>(slot.format, piece_ + first / kPieceValues * slot.piece_bytes,
                        columns() - column, factor_of(own_row(), column),
                        tile.address + own_row() * tile.pitch + skipped * sizeof(Out));
    }
    __syncwarp();
    return tile;
  }

  // In place of a tile: lane 4g + t gets its run t of rows g and g + 8, without their factors.
  JAXGGML_FN Fragments fragments(uint32_t first) const {
    const CacheSlot& slot = source_.slot;
    // Rows of whole tiles have an even size, so those 8 apart are aligned alike.
    const uint32_t lower = piece_ + first / kPieceValues * slot.piece_bytes;
    return unpack_fragments(slot.format, lower, lower + 8 * slot.pitch);
  }

  JAXGGML_FN float factor_of(uint32_t row, uint32_t column) const {
    if (!scale().data) return 1;
    return shared_at<float>(factor_at(row, min(column >> kScaleTileLog2, scale().columns - 1)));
  }

  // See `scrub`.
  JAXGGML_FN uint32_t scrub_tile(Tile tile, uint32_t first) const {
    const uint32_t exponents = sizeof(Out) == 4 ? 0x7F800000 : exponents_of(source_.slot.type);
    return scrub<kStep>(tile, columns_from(first) * sizeof(Out), exponents);
  }

  // Of the tile that starts at `first`, with the zeros that follow the row.
  JAXGGML_FN uint32_t columns_from(uint32_t first) const {
    return min(round_up(columns(), 16u) - first, uint32_t{kColumns});
  }

 private:
  JAXGGML_FN static uint32_t own_row() { return threadIdx.x % kStep; }
  JAXGGML_FN static uint32_t own_piece() { return threadIdx.x % 32 / kStep; }
  JAXGGML_FN const Scale& scale() const { return source_.stack.scale; }

  JAXGGML_FN uint32_t start_of(uint32_t row) const {
    const auto& [stack, slot, area, first_cell, head] = source_;
    const uint32_t shift = ((first_cell + row) * stack.rows + head) * stack.row_bytes % 16;
    return source_.slot_start() + row * slot.pitch + shift;
  }

  JAXGGML_FN uint32_t factor_at(uint32_t row, uint32_t scale_tile) const {
    return source_.area + source_.slot.factors + (scale_tile * kStep + row) * sizeof(float);
  }

  JAXGGML_FN void fetch_factors(uint32_t step) const {
    const uint32_t cell =
        min(source_.first_cell + step * kStep + own_row(), source_.stack.count - 1);
#pragma unroll 1
    for (int32_t i = own_piece(); i < scale().columns; i += 32 / kStep) {
      ptx::copy_4(factor_at(own_row(), i), scale().at(cell, source_.head) + i);
    }
  }

  const Source source_;
  Copier copier_;
  const uint32_t unpacked_;
  uint32_t piece_;  // This lane's, of the first tile.
};

}  // namespace jaxggml::cuda
