// Streams a warp's step of each unit through a ring of its own. As in loaders.cuh, a row keeps its
// misalignment, and has zeros past its end.
#pragma once

#include "cuda/matmul/thin.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {

template <int kStepBytes>
class UnitStream {
 public:
  JAXGGML_FN UnitStream(const ThinPass& pass, const ThinWork& work, uint32_t warp, uint8_t* shared)
      : pass_(pass),
        work_(work),
        slots_(shared + pass.slots_offset + warp * pass.slots * pass.slot_bytes),
        barriers_(ptx::shared_address(shared) + warp * kThinMostSlots * 8) {}

  JAXGGML_FN void start() const {
#pragma unroll 1
    for (uint32_t slot = 0; slot < pass_.slots; ++slot) {
      if (ptx::elect_one()) {
        ptx::init_barrier(barriers_ + 8 * slot, pass_.box_copies ? 1 : 32);
        ptx::publish_barriers();
      }
      __syncwarp();
      fetch(slot, slot);
    }
  }

  // Where a row lies in a slot. Units start 16 rows apart, so they are all aligned alike.
  JAXGGML_FN uint32_t place_of_row(uint32_t row) const {
    const Stack& up = pass_.product.up;
    return row * pass_.row_pitch + ((work_.matrix * up.rows + row) * up.row_bytes + done()) % 16;
  }

  JAXGGML_FN const uint8_t* wait() const {
    ptx::wait_for_barrier(barriers_ + 8 * oldest_, lap_);
    return slots_ + oldest_ * pass_.slot_bytes;
  }

  // Gives the slot of `unit`, the oldest, to a later one.
  JAXGGML_FN void release(uint32_t unit) {
    __syncwarp();
    fetch(unit + pass_.slots, oldest_);
    if (++oldest_ == pass_.slots) oldest_ = 0, lap_ ^= 1;
  }

 private:
  JAXGGML_FN uint32_t done() const { return work_.step * kStepBytes; }

  JAXGGML_FN void fetch(uint32_t unit, uint32_t slot) const {
    const Stack& up = pass_.product.up;
    const uint32_t first_row = work_.group_of(unit) * kUnitRows, gate = unit & work_.gated;
    const uint32_t to = ptx::shared_address(slots_) + slot * pass_.slot_bytes;
    const uint32_t barrier = barriers_ + 8 * slot;
    if (first_row >= up.rows) return;
    if (ptx::kHasBulkCopy && pass_.box_copies) {
      if (!ptx::elect_one()) return;
      ptx::expect_bytes(barrier, kUnitRows * pass_.row_pitch);
      ptx::box_copy(to, &pass_.boxes[gate], work_.matrix * up.rows + first_row, done() / 16 * 4,
                    barrier, ptx::cache_policy(/*read_once=*/true));
      return;
    }
    // Four lanes share a row, and its neighbour eight rows on.
    const uint8_t* first = (gate ? pass_.product.gate : up).row(work_.matrix, first_row) + done();
#pragma unroll 1
    for (uint32_t row = threadIdx.x % 32 / 4; row < min(kUnitRows, up.rows - first_row); row += 8) {
      const uint8_t* start = first + uint64_t{row} * uint32_t(up.row_bytes);
      const int misalignment = reinterpret_cast<uintptr_t>(start) % 16;
      const int left = up.row_bytes - done() + misalignment;
#pragma unroll
      for (int i = 0; i < kStepBytes + 15; i += 4 * 16) {
        const int at = i + threadIdx.x % 4 * 16;
        if (at >= 16 * pass_.row_chunks) break;
        ptx::copy_16(to + row * pass_.row_pitch + at, start - misalignment + at,
                     max(0, min(16, left - at)));
      }
    }
    ptx::arrive_after_copies(barrier);
  }

  const ThinPass& pass_;
  const ThinWork& work_;
  uint8_t* const slots_;
  const uint32_t barriers_;
  uint32_t oldest_ = 0, lap_ = 0;
};

}  // namespace jaxggml::cuda
