#pragma once

#include "cuda/ptx.cuh"
#include "cuda/ring.h"

namespace jaxggml::cuda {

// One thread's place in a ring. Each slot has two barriers: one says it is full, the other free.
class Ring {
 public:
  JAXGGML_FN Ring(const RingShape& shape, uint32_t barriers) : shape_(shape), barriers_(barriers) {}

  JAXGGML_FN void init(uint32_t fillers, uint32_t readers) const {
#pragma unroll
    for (int i = 0; i < 2 * kMostSlots; ++i) {
      ptx::init_barrier(barriers_ + 8 * i, i % 2 ? readers : fillers);
    }
  }

  JAXGGML_FN uint32_t slot() const { return slot_; }
  JAXGGML_FN uint32_t offset() const { return shape_.offset + slot_ * shape_.slot_bytes; }
  JAXGGML_FN uint32_t full() const { return barriers_ + 16 * slot_; }
  JAXGGML_FN uint32_t free() const { return full() + 8; }

  // Asking a barrier takes about a hundred cycles, which a look ahead hides behind other work.
  // Only for a slot that is on its way: otherwise the answer takes microseconds.
  JAXGGML_FN void look_ahead() { seen_full_ = ptx::has_passed(full(), lap_); }

  JAXGGML_FN void wait_until_full() const {
    if (!seen_full_) [[unlikely]]
      ptx::wait_for_barrier(full(), lap_);
  }

  JAXGGML_FN void wait_until_free() const { ptx::wait_for_barrier(free(), lap_ ^ 1); }

  JAXGGML_FN void advance() {
    if (++slot_ == shape_.slots) slot_ = 0, lap_ ^= 1;
    seen_full_ = false;
  }

 private:
  const RingShape& shape_;
  const uint32_t barriers_;
  uint32_t slot_ = 0, lap_ = 0;
  bool seen_full_ = false;
};

}  // namespace jaxggml::cuda
