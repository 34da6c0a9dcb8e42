// A thread group of one thread, for the code in core/ that is generic over its `ThreadGroup`.
#pragma once

#include <cstdint>

namespace jaxggml::cpu {

struct SingleThread {
  static constexpr uint32_t kSize = 1;
  static uint32_t rank() { return 0; }
  static void sync() {}
  static int32_t max(int32_t own) { return own; }
  static int32_t min(int32_t own) { return own; }
  static float sum(float own) { return own; }
  static float exchange(float own, uint32_t) { return own; }
};

}  // namespace jaxggml::cpu
