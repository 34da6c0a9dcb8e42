// Slots of shared memory that some warps fill and others read, in turn.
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
