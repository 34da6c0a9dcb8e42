// A warp's slot in shared memory, through which its units pass. The warp takes a whole unit into
// registers and then requests the next, so one slot is enough to keep memory busy.
//
// As in matmul/loaders.cuh, a row's part keeps its misalignment, and has zeros past the row's end.
#pragma once

#include "cuda/matmul/small_batch/pass.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {

struct Unit {
  uint32_t matrix, split, first_row;
};

// By a whole warp: eight lanes share a row, and every fourth one after it. `left` is what each row
// has from `first` on. It is a function of its own so that it takes no room in the formats' loops.
__device__ __noinline__ inline void copy_rows(uint32_t to, uint32_t pitch, uint32_t chunks,
                                              const uint8_t* first, uint32_t rows,
                                              uint32_t row_bytes, int32_t left) {
  const uint32_t lane = threadIdx.x % 32;
#pragma unroll 1
  for (uint32_t row = lane / 8; row < rows; row += 4) {
    const uint8_t* start = first + uint64_t{row} * row_bytes;
    const int32_t misalignment = reinterpret_cast<uintptr_t>(start) % 16, end = left + misalignment;
    const uint32_t own = to + row * pitch;
    int32_t at = lane % 8 * 16;
    start -= misalignment;
#pragma unroll 3
    for (; at + 16 <= min(end, 16 * chunks); at += 128) ptx::copy_16(own + at, start + at);
#pragma unroll 1
    for (; at < 16 * chunks; at += 128) ptx::copy_16(own + at, start + at, max(0, end - at));
  }
  ptx::commit_copies();
}

class UnitSlot {
 public:
  JAXGGML_FN UnitSlot(const SmallBatchPass& pass, const SmallBatchPart& part, uint32_t warp,
                      uint8_t* shared)
      : part_(part),
        bytes_(shared + pass.slots_offset + warp * pass.slot_bytes),
        barrier_(ptx::shared_address(shared) + 8 * warp) {
    if (by_tma() && ptx::elect_one()) ptx::init_barrier(barrier_), ptx::publish_barriers();
    __syncwarp();
  }

  // Once all lanes have read the last unit.
  JAXGGML_FN void fetch(Unit unit) const {
    const Stack& stack = part_.stack;
    const uint32_t to = ptx::shared_address(bytes_), done = unit.split * part_.split_bytes;
    __syncwarp();
    if (!by_tma()) {
      return copy_rows(
          to, part_.row_pitch, part_.row_chunks, stack.row(unit.matrix, unit.first_row) + done,
          min(kUnitRows, stack.rows - unit.first_row), stack.row_bytes, stack.row_bytes - done);
    }
    if (!ptx::elect_one()) return;
    const uint32_t size = kUnitRows * part_.row_pitch,
                   row = unit.matrix * stack.pitch_rows + unit.first_row;
    const uint64_t policy = ptx::cache_policy(/*read_once=*/true);
    ptx::expect_bytes(barrier_, size);
    if (part_.copies == SmallBatchCopies::kRange) {
      ptx::bulk_copy(to, stack.data + uint64_t{row} * part_.row_pitch, size, barrier_, policy);
    } else {
      ptx::box_copy(to, &part_.boxes, row, done / 16 * 2, barrier_, policy);
    }
  }

  JAXGGML_FN void wait() {
    if (by_tma()) {
      ptx::wait_for_barrier(barrier_, phase_), phase_ ^= 1;
    } else {
      ptx::wait_for_copies<0>();
      __syncwarp();
    }
  }

  // Units start 16 rows apart, so those of a task are all aligned alike.
  JAXGGML_FN const uint8_t* row(uint32_t matrix, uint32_t split, uint32_t row) const {
    const Stack& stack = part_.stack;
    const uint32_t start =
        (matrix * stack.pitch_rows + row) * stack.row_bytes + split * part_.split_bytes;
    return bytes_ + row * part_.row_pitch + (has_zeros() ? start % 16 : 0);
  }

  // Otherwise each row follows the last directly.
  JAXGGML_FN bool has_zeros() const { return part_.copies != SmallBatchCopies::kRange; }

 private:
  JAXGGML_FN bool by_tma() const {
    return ptx::kHasBulkCopy && part_.copies != SmallBatchCopies::kChunks;
  }

  const SmallBatchPart& part_;
  uint8_t* const bytes_;
  const uint32_t barrier_;
  uint32_t phase_ = 0;
};

}  // namespace jaxggml::cuda
