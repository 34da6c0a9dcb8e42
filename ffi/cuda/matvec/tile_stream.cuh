// Streams one warp's tiles of weights through its own ring of slots in shared memory.
// Warps never wait for each other, so a slow tile holds up only the warp that needs it.
#pragma once

#include "cuda/matvec/pass.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {

// A warp takes its tiles in this order: by row group, then by matrix, then by piece.
class TileStream {
 public:
  // Takes the row groups `first_group`, `first_group + group_step` and so on.
  JAXGGML_FN TileStream(const MatvecPass& pass, uint32_t first_group, uint32_t group_step,
                        uint32_t warp, uint8_t* shared)
      : pass_(pass),
        group_step_(group_step),
        slots_(shared + pass.slots_offset + warp * pass.stages * pass.slot_bytes),
        barriers_(ptx::shared_address(shared) + warp * kMatvecMaxStages * 8),
        next_group_(first_group) {
    if constexpr (ptx::kHasBulkCopy) {
      if (ptx::elect_one()) {
        for (int slot = 0; slot < kMatvecMaxStages; ++slot) ptx::init_barrier(barriers_ + 8 * slot);
        ptx::publish_barriers();
      }
      __syncwarp();
    }
  }

  // This comes apart from the constructor, since an expert's id is known only later.
  JAXGGML_FN void choose(uint32_t matrix) {
    first_offset_ = matrix * pass_.matrix_bytes + pass_.first_byte;
  }

  // Requests the first tiles, for the slots in this range.
  JAXGGML_FN void fill(uint32_t first, uint32_t end) {
#pragma unroll 1
    for (uint32_t slot = first; slot < end; ++slot) fetch_next_into(slot);
  }

  // The bytes of the oldest tile, which belongs to `group`.
  JAXGGML_FN const uint8_t* wait(uint32_t group) const {
    if (bulk()) {
      ptx::wait_for_barrier(barriers_ + 8 * oldest_, phase_);
    } else if (pass_.stages == 1) {
      ptx::wait_for_copies<0>();
    } else {
      ptx::wait_for_copies<kMatvecMaxStages - 1>();
    }
    __syncwarp();
    // Pieces start at multiples of 16 bytes from their group.
    return slots_ + oldest_ * pass_.slot_bytes + offset_of(group) % 16;
  }

  // Waits for the copies that this thread committed before the stream started.
  JAXGGML_FN void wait_for_earlier_copies() const {
    if (bulk()) {
      ptx::wait_for_copies<0>();
    } else if (pass_.stages == 1) {
      ptx::wait_for_copies<1>();
    } else {
      ptx::wait_for_copies<kMatvecMaxStages>();
    }
  }

  // Gives the oldest tile's slot to the next tile.
  JAXGGML_FN void release() {
    __syncwarp();
    fetch_next_into(oldest_);
    if (++oldest_ == pass_.stages) oldest_ = 0, phase_ ^= 1;
  }

 private:
  JAXGGML_FN static uint32_t lane() { return threadIdx.x % 32; }
  JAXGGML_FN bool bulk() const { return ptx::kHasBulkCopy && pass_.bulk_copies; }

  JAXGGML_FN uint64_t offset_of(uint32_t group) const {
    return first_offset_ + uint64_t{group} * pass_.group_bytes;
  }

  JAXGGML_FN void fetch_next_into(uint32_t slot) {
    if (next_group_ < pass_.row_groups) {
      const bool last_piece = next_piece_ + 1 == pass_.pieces;
      fetch(pass_.weights[next_matrix_], offset_of(next_group_) + next_piece_ * pass_.piece_bytes,
            last_piece ? pass_.last_piece_bytes : pass_.piece_bytes, slot);
      next_piece_ = last_piece ? 0 : next_piece_ + 1;
      if (last_piece && ++next_matrix_ == pass_.matrices) {
        next_matrix_ = 0, next_group_ += group_step_;
      }
    }
    if (!bulk()) ptx::commit_copies();
  }

  // Copies move aligned 16-byte chunks, so they take a little of the neighbouring tiles along.
  JAXGGML_FN void fetch(const uint8_t* buffer, uint64_t offset, uint32_t size,
                        uint32_t slot) const {
    const uint64_t start = offset - offset % 16;
    const uint8_t* from = buffer + start;
    uint8_t* to = slots_ + slot * pass_.slot_bytes;
    uint32_t bytes = round_up<uint32_t>(offset % 16 + size, 16);
    if (start + bytes > pass_.buffer_bytes) [[unlikely]] {
      // The buffer ends first. What is left after its last whole chunk goes byte by byte.
      const uint32_t left = pass_.buffer_bytes - start;
      bytes = left - left % 16;
      if (lane() < left % 16) {
        to[bytes + lane()] = from[bytes + lane()];
        ptx::fence_bulk_copies();
      }
    }

    if (bulk()) {
      if (!ptx::elect_one()) return;
      const uint32_t barrier = barriers_ + 8 * slot;
      const uint64_t policy = ptx::cache_policy(/*read_once=*/true);
      ptx::expect_bytes(barrier, bytes);
      if (bytes) ptx::bulk_copy(ptx::shared_address(to), from, bytes, barrier, policy);
    } else {
#pragma unroll 1
      for (uint32_t i = 16 * lane(); i < bytes; i += 16 * 32) {
        ptx::copy_16(ptx::shared_address(to) + i, from + i);
      }
    }
  }

  const MatvecPass& pass_;
  uint64_t first_offset_;
  const uint32_t group_step_;
  uint8_t* const slots_;
  const uint32_t barriers_;
  uint32_t next_group_, next_matrix_ = 0, next_piece_ = 0;
  uint32_t oldest_ = 0, phase_ = 0;
};

}  // namespace jaxggml::cuda
