// The two ways for a warp to bring a step of one head's keys or values to its slot.
//
// A head's rows lie between the other heads', and start at any byte. So the copies move the aligned
// chunks that cover a row, and it keeps its misalignment in the slot. The positions that no query
// sees may end up with anything.
#pragma once

#include "cuda/attention/pass.h"
#include "cuda/ptx.cuh"
#include "cuda/registers.cuh"

namespace jaxggml::cuda {

// One head of the cache from `first_cell` on, which counts positions through all sequences.
struct Source {
  const Stack& stack;
  const CacheSlot& slot;
  uint32_t area;  // The warp's address.
  uint32_t first_cell, head;

  JAXGGML_FN uint32_t slot_start() const { return area + slot.offset; }
};

// Each lane copies its own chunks.
template <int kStep>
class ChunkCopier {
 public:
  JAXGGML_FN explicit ChunkCopier(const Source& source) {
    const auto& [stack, slot, area, first_cell, head] = source;
    const auto [row, chunk] = slot.sweep_chunks.divmod(threadIdx.x % 32);
    from_ = reinterpret_cast<uintptr_t>(stack.row(first_cell + row, head)) + 16 * chunk;
    to_ = source.slot_start() +
          (row < slot.sweep_rows ? row * slot.pitch + 16 * chunk : kStep * slot.pitch);
    // The last chunk of a row may reach up to 30 bytes past it.
    inner_steps_ = slot.chunks <= 32 ? max(int32_t(stack.count - first_cell) - 30, 0) / kStep : 0;
    pin(to_);
  }

  JAXGGML_FN void start(const Source& source, uint32_t step) const {
    const CacheSlot& slot = source.slot;
    const uint32_t slot_end = source.slot_start() + kStep * slot.pitch;
    uint64_t from = from_ + step * slot.step_bytes;
    uint32_t to = to_;
    const auto chunk = [&] { return reinterpret_cast<const uint8_t*>(from & ~uint64_t{15}); };
    const auto next_sweep = [&] { from += slot.sweep_bytes, to += slot.sweep_pitch; };
    if (step < inner_steps_) [[likely]] {
#pragma unroll 1
      for (uint32_t rows = 0; rows < kStep; rows += kSweepsAtOnce * slot.sweep_rows) {
#pragma unroll
        for (int i = 0; i < kSweepsAtOnce; ++i, next_sweep())
          ptx::copy_16_if(to < slot_end, to, chunk());
      }
      return;
    }
    const uint8_t* end = source.stack.row(source.stack.count, 0);
    const uint32_t left = slot.chunks - slot.sweep_chunks.divmod(threadIdx.x % 32).remainder;
#pragma unroll 1
    for (; to < slot_end; next_sweep()) {
#pragma unroll 1
      for (uint32_t at = 0; at < 16 * left && chunk() + at < end; at += 16 * 32) {
        ptx::copy_16(to + at, chunk() + at, std::min<int64_t>(end - (chunk() + at), 16));
      }
    }
  }

  JAXGGML_FN void wait() const {}  // They are in the reader's group of copies.

 private:
  static constexpr int kSweepsAtOnce = 3;

  uint64_t from_;  // This lane's part in the first sweep of step 0.
  uint32_t to_;
  uint32_t inner_steps_;  // Those that need no care for the cache's end, or for long rows.
};

// The TMA does it all, if the cache has a multiple of 16 bytes for each position.
template <int kStep>
class BoxCopier {
 public:
  // `lap` counts the times that the barrier has been used.
  JAXGGML_FN BoxCopier(const CUtensorMap& boxes, uint32_t barrier, uint32_t lap)
      : boxes_(boxes), barrier_(barrier), lap_(lap) {}

  JAXGGML_FN void start(const Source& source, uint32_t step) const {
    const uint32_t row_bytes = source.stack.row_bytes;
    const bool aligned = row_bytes % 16 == 0;
    if (!ptx::elect_one()) return;
    ptx::expect_bytes(barrier_, kStep * source.slot.pitch);
    ptx::box_copy(source.slot_start(), &boxes_, source.first_cell + step * kStep,
                  aligned ? source.head : 0, aligned ? 0 : source.head * row_bytes / 16 * 4,
                  barrier_, ptx::cache_policy(/*read_once=*/true));
  }

  JAXGGML_FN void wait() { ptx::wait_for_barrier(barrier_, lap_++ % 2); }

 private:
  const CUtensorMap& boxes_;
  const uint32_t barrier_;
  uint32_t lap_;
};

}  // namespace jaxggml::cuda
