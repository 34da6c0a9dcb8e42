// The lockstep kernel's shared memory, and how the cache gets there.
#pragma once

#include "cuda/attention/lockstep/pass.h"
#include "cuda/registers.cuh"
#include "cuda/shared.cuh"

namespace jaxggml::cuda {

// Heads are padded to kColumns, so that every address is a constant and no loop is left.
template <Factors kType, uint32_t kWidth>
struct LockstepShape {
  static constexpr Factors kFactors = kType;
  static constexpr uint32_t kColumns = kWidth;
  static constexpr bool kLatent = kColumns > kMostValueColumns;
  static constexpr uint32_t kTurnSteps = kColumns == 512 ? 4 : kLockstepWarps;
  static constexpr uint32_t kPitch = padded_pitch(2 * kColumns);
  static constexpr uint32_t kTileBytes = kTurnSteps * kLockstepStep * kPitch;

  struct Shared {
    uint2 weights[kLockstepWarps][32];  // As each lane hands them to the tensor cores.
    float peaks[kLockstepRows][kLockstepWarps];
    float factors[kLockstepRows];
  };

  // These follow it.
  static constexpr uint32_t kQueries = sizeof(Shared);
  static constexpr uint32_t kKeys = kQueries + kLockstepRows * kPitch;
  static constexpr uint32_t kValues = kLatent ? kKeys : kKeys + kTileBytes;
  static constexpr uint32_t kBytes = kValues + kTileBytes;
};

// A warp's step. The masks have a bit for each position.
struct StepPlace {
  int32_t cell = 0;
  uint32_t seen = 0;
  uint32_t fresh = 0;  // The row that another warp fills, since the cache does not have it yet.
};

// Eight lanes take each row of a warp's step, and call `visit(to, from, row, is_in_row)` for their
// chunks of 16 bytes.
template <class Shape>
JAXGGML_FN void for_each_chunk(const Stack& cache, uint64_t position_bytes, uint32_t head,
                               int32_t cell, auto visit) {
  // Otherwise the compiler would keep every address in a register for later turns.
  uint32_t thread = threadIdx.x;
  pin(thread);
  const uint32_t first_row = thread % 32 / 8, first = thread % 8 * 16;
  if (Shape::kTurnSteps < kLockstepWarps && thread / 32 >= Shape::kTurnSteps) return;
  const uint8_t* from = cache.row(cell + int32_t(first_row), head) + first;
  const uint32_t to = (thread / 32 * kLockstepStep + first_row) * Shape::kPitch + first;
#pragma unroll
  for (uint32_t row = 0; row < kLockstepStep; row += 4, from += 4 * position_bytes) {
#pragma unroll
    for (uint32_t at = 0; at < 2 * Shape::kColumns; at += 8 * 16) {
      visit(to + row * Shape::kPitch + at, from + at, first_row + row,
            first + at < uint32_t(cache.row_bytes));
    }
  }
}

// The rows of one cache head.
template <class Shape>
class LockstepTiles {
 public:
  JAXGGML_FN LockstepTiles(const LockstepPass& pass, uint32_t head) : pass_(pass), head_(head) {}

  // Each of these two commits a group of copies.
  JAXGGML_FN void fetch_keys(StepPlace place) const {
    fetch(pass_.k, pass_.key_position_bytes, Shape::kKeys, place);
    ptx::commit_copies();
  }

  JAXGGML_FN void fetch_values(StepPlace place) const {
    if (!Shape::kLatent) fetch(pass_.v, pass_.value_position_bytes, Shape::kValues, place);
    ptx::commit_copies();
  }

  // The L2 cache is coherent, so this is safe even for what the previous kernel still writes.
  JAXGGML_FN void prefetch(StepPlace place) const {
    const auto line = [&](uint32_t, const uint8_t* from, uint32_t row, bool is_in_row) {
      if (threadIdx.x % 8 == 0 && is_in_row && place.seen >> row & 1) ptx::prefetch_line(from);
    };
    for_each_chunk<Shape>(pass_.k, pass_.key_position_bytes, head_, place.cell, line);
    if (Shape::kLatent) return;
    for_each_chunk<Shape>(pass_.v, pass_.value_position_bytes, head_, place.cell, line);
  }

 private:
  JAXGGML_FN void fetch(const Stack& cache, uint64_t position_bytes, uint32_t tile,
                        StepPlace place) const {
    for_each_chunk<Shape>(cache, position_bytes, head_, place.cell,
                          [&](uint32_t to, const uint8_t* from, uint32_t row, bool is_in_row) {
                            if (is_in_row && place.fresh >> row & 1) return;
                            const bool is_seen = is_in_row && place.seen >> row & 1;
                            ptx::copy_16(shared_start() + tile + to, from, is_seen ? 16 : 0);
                          });
  }

  const LockstepPass& pass_;
  const uint32_t head_;
};

}  // namespace jaxggml::cuda
