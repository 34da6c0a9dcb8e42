// Ways to keep values in registers.
#pragma once

#include <type_traits>

#include "core/numeric.h"

// For large lambdas, which would otherwise become calls, with their sums in memory.
#define JAXGGML_INLINE __attribute__((always_inline))

namespace jaxggml::cuda {

// Calls `body` with `value` as a compile-time constant, since registers cannot be indexed.
template <int kFirst, int kLast>
JAXGGML_FN void with_constant(uint32_t value, auto body) {
  constexpr int kMiddle = (kFirst + kLast) / 2;
  if constexpr (kFirst == kLast) {
    body(std::integral_constant<int, kFirst>{});
  } else if (value > kMiddle) {
    with_constant<kMiddle + 1, kLast>(value, body);
  } else {
    with_constant<kFirst, kMiddle>(value, body);
  }
}

// Keeps the compiler from moving the register's reads and writes across this point.
JAXGGML_FN void pin(float& value) { asm volatile("" : "+f"(value)); }
JAXGGML_FN void pin(uint32_t& value) { asm volatile("" : "+r"(value)); }
JAXGGML_FN void pin(void*& value) { asm volatile("" : "+l"(value)); }

template <class T, int kCount>
JAXGGML_FN void pin(T (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) pin(values[i]);
}

}  // namespace jaxggml::cuda
