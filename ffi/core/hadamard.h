// The Walsh-Hadamard transform, which spreads an outlier over its neighbours before they are
// quantized. Divided by the root of its width, it keeps dot products and is its own inverse.
#pragma once

#include <array>

#include "core/numeric.h"

namespace jaxggml {

// Values are transformed within each block, so attention's epilogues can undo that in registers.
inline constexpr uint32_t kValueHadamardWidth = 32;
inline constexpr float kValueHadamardFactor = 0.17677669529663687f;  // 1 / sqrt(32)

// Transforms each `width` of `count` values in place, without that division. `width` is a power of
// two that divides `count`. `ThreadGroup` is a warp or one thread, as in core/router.h.
template <class ThreadGroup>
JAXGGML_FN void hadamard(float* values, uint32_t count, uint32_t width) {
  if (width == 1) return;
  // The steps depend on each other, so as many as possible stay in the thread group's registers.
  constexpr uint32_t kOwn = 4, kHeld = kOwn * ThreadGroup::kSize;
  for (uint32_t first = ThreadGroup::rank(); first - ThreadGroup::rank() < count; first += kHeld) {
    const auto at = [&](uint32_t i) { return first + i * ThreadGroup::kSize; };
    std::array<float, kOwn> x;
    JAXGGML_UNROLL
    for (uint32_t i = 0; i < kOwn; ++i) x[i] = at(i) < count ? values[at(i)] : 0;
    JAXGGML_UNROLL
    for (uint32_t distance = 1; distance < kHeld; distance *= 2) {
      if (distance == width) break;
      const std::array own = x;
      JAXGGML_UNROLL
      for (uint32_t i = 0; i < kOwn; ++i) {
        const float other = distance < ThreadGroup::kSize ? ThreadGroup::exchange(own[i], distance)
                                                          : own[i ^ distance / ThreadGroup::kSize];
        x[i] = other + (at(i) & distance ? -own[i] : own[i]);
      }
    }
    JAXGGML_UNROLL
    for (uint32_t i = 0; i < kOwn; ++i) {
      if (at(i) < count) values[at(i)] = x[i];
    }
  }
  ThreadGroup::sync();
  for (uint32_t distance = kHeld; distance < width; distance *= 2) {
    for (uint32_t pair = ThreadGroup::rank(); pair < count / 2; pair += ThreadGroup::kSize) {
      const uint32_t first = 2 * pair - (pair & (distance - 1));
      const float a = values[first], b = values[first + distance];
      values[first] = a + b, values[first + distance] = a - b;
    }
    ThreadGroup::sync();
  }
}

}  // namespace jaxggml
