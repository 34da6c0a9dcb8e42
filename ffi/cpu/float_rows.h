// Moves rows between the operands' float types and float32. Part of kernels.cc.
#pragma once

#include "cpu/float_math.h"

namespace jaxggml::cpu::inline JAXGGML_TARGET {

inline void widen_row(InputFloats from, int64_t at, int64_t count, float* __restrict to) {
  from.specialize([&](InputFloats known) __attribute__((always_inline)) {
    for (int64_t i = 0; i < count; ++i) to[i] = known[at + i];
  });
}

inline void narrow_row(const float* __restrict from, int64_t count, OutputFloats to, int64_t at) {
  int64_t done = 0;
#ifdef JAXGGML_AVX2
  for (; to.type == FloatType::kF16 && done + kWidth <= count; done += kWidth) {
    const __m128i halves = _mm256_cvtps_ph(load<Floats>(from + done), _MM_FROUND_TO_NEAREST_INT);
    memcpy(static_cast<uint16_t*>(to.data) + at + done, &halves, sizeof halves);
  }
#endif
  to.specialize([&](OutputFloats known) __attribute__((always_inline)) {
    for (int64_t i = done; i < count; ++i) known.store(at + i, from[i]);
  });
}

// Zero has the same bits in every float type.
JAXGGML_FN void clear_row(OutputFloats to, int64_t at, int64_t count) {
  memset(to.from(at).data, 0, count * bytes_of(to.type));
}

}  // namespace jaxggml::cpu::inline JAXGGML_TARGET
