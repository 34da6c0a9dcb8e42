// Streams units of weights through a ring buffer. Either each warp has a ring for its own step of
// each unit, or each thread group has one for whole units. As in matmul/loaders.cuh, a warp's part
// of a row keeps its misalignment, and has zeros past the row's end.
#pragma once

#include "cuda/matmul/small_batch/pass.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {

template <int kStepBytes>
class UnitStream {
 public:
  JAXGGML_FN UnitStream(const SmallBatchPass& pass, uint32_t warp, uint32_t thread_group,
                        uint32_t step, uint8_t* shared)
      : pass_(pass),
        step_(step),
        slots_(shared + pass.slots_offset +
               (by_thread_group() ? thread_group : warp) * pass.slots * pass.slot_bytes),
        barriers_(ptx::shared_address(shared) +
                  (by_thread_group() ? thread_group : warp) * kSmallBatchMostSlots * 16) {
    if (const uint32_t slot = threadIdx.x % 32; fetches() && slot < pass.slots) {
      ptx::init_barrier(full(slot), pass.copies == SmallBatchCopies::kChunks ? 32 : 1);
      ptx::init_barrier(free(slot), pass.thread_group_warps.count * 32);
      ptx::publish_barriers();
    }
    by_thread_group() ? __syncthreads() : __syncwarp();
  }

  // Requests some of the work's first units, once all earlier ones are released.
  JAXGGML_FN void start(const SmallBatchWork& work, uint32_t first, uint32_t end) const {
#pragma unroll 1
    for (uint32_t unit = first; unit < end && fetches(); ++unit) {
      const uint32_t slot = oldest_ + unit;
      fetch(work, unit, slot < pass_.slots ? slot : slot - pass_.slots);
    }
  }

  // Where a row lies in a slot. Units start 16 rows apart, so they are all aligned alike.
  JAXGGML_FN uint32_t place_of_row(const SmallBatchWork& work, uint32_t row) const {
    const Stack& up = pass_.product.up;
    if (by_thread_group()) return row * up.row_bytes + done();
    return row * pass_.row_pitch +
           ((work.matrix * up.pitch_rows + row) * up.row_bytes + done()) % 16;
  }

  JAXGGML_FN const uint8_t* wait() const {
    ptx::wait_for_barrier(full(oldest_), lap_);
    return slots_ + oldest_ * pass_.slot_bytes;
  }

  // Gives the slot of `unit`, the oldest, to a later one.
  JAXGGML_FN void release(const SmallBatchWork& work, uint32_t unit) {
    if (by_thread_group()) {
      ptx::arrive(free(oldest_));
      // The thread group has most likely finished the unit before, so waiting for its slot costs
      // little.
      if (fetches() && unit > 0) {
        const uint32_t slot = (oldest_ ? oldest_ : pass_.slots) - 1;
        ptx::wait_for_barrier(free(slot), lap_ ^ !oldest_);
        fetch(work, unit - 1 + pass_.slots, slot);
      }
    } else {
      __syncwarp();
      fetch(work, unit + pass_.slots, oldest_);
    }
    if (++oldest_ == pass_.slots) oldest_ = 0, lap_ ^= 1;
  }

 private:
  JAXGGML_FN bool by_thread_group() const {
    return ptx::kHasBulkCopy && pass_.copies == SmallBatchCopies::kUnits;
  }
  JAXGGML_FN bool fetches() const { return !by_thread_group() || step_ == 0; }
  JAXGGML_FN uint32_t full(uint32_t slot) const { return barriers_ + 16 * slot; }
  JAXGGML_FN uint32_t free(uint32_t slot) const { return full(slot) + 8; }
  JAXGGML_FN uint32_t done() const { return step_ * kStepBytes; }

  JAXGGML_FN void fetch(const SmallBatchWork& work, uint32_t unit, uint32_t slot) const {
    const Stack& up = pass_.product.up;
    const uint32_t first_row = work.group_of(unit) * kUnitRows, gate = unit & work.gated;
    const uint32_t to = ptx::shared_address(slots_) + slot * pass_.slot_bytes;
    const uint32_t barrier = full(slot);
    if (unit >= work.units) return;
    const Stack& stack = gate ? pass_.product.gate : up;
    if (ptx::kHasBulkCopy && pass_.copies != SmallBatchCopies::kChunks) {
      if (!ptx::elect_one()) return;
      const uint32_t bytes = kUnitRows * pass_.row_pitch;
      const uint64_t policy = ptx::cache_policy(/*read_once=*/true);
      ptx::expect_bytes(barrier, bytes);
      if (by_thread_group())
        return ptx::bulk_copy(to, stack.row(work.matrix, first_row), bytes, barrier, policy);
      ptx::box_copy(to, &pass_.boxes[gate], work.matrix * up.pitch_rows + first_row,
                    done() / 16 * 4, barrier, policy);
      return;
    }
    // Four lanes share a row, and its neighbour eight rows on.
    const uint8_t* first = stack.row(work.matrix, first_row) + done();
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

  const SmallBatchPass& pass_;
  const uint32_t step_;
  uint8_t* const slots_;
  const uint32_t barriers_;
  uint32_t oldest_ = 0, lap_ = 0;
};

}  // namespace jaxggml::cuda
