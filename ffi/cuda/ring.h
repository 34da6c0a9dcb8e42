// A ring buffer in shared memory. Producer warps fill its slots in turn, and consumers read them.
#pragma once

#include <stdint.h>

namespace jaxggml::cuda {

inline constexpr int kMostSlots = 8;
inline constexpr int kRingBarrierBytes = 2 * 8 * kMostSlots;

struct RingShape {
  uint32_t offset;
  uint32_t slot_bytes;
  uint32_t slots;
};

}  // namespace jaxggml::cuda
