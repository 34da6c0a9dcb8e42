// rope for the heads of one token. Part of kernels.cc.
#pragma once

#include "core/rope.h"
#include "cpu/float_rows.h"

namespace jaxggml::cpu::inline JAXGGML_TARGET {

// Leaves the other columns of `to` as they are.
JAXGGML_FN void turn_pairs(const Rotation& rotation, uint64_t angles, const float* __restrict from,
                           float* __restrict to) {
  const float *cos = rotation.cos + angles, *sin = rotation.sin + angles;
  const int64_t pairs = rotation.pairs;
  from += rotation.start, to += rotation.start;
  const auto turn = [&](int64_t stride, int64_t distance) __attribute__((always_inline)) {
#pragma GCC ivdep
    for (int64_t i = 0; i < pairs; ++i) {
      const float a = from[i * stride], b = from[i * stride + distance];
      to[i * stride] = a * cos[i] - b * sin[i];
      to[i * stride + distance] = a * sin[i] + b * cos[i];
    }
  };
  rotation.interleaved ? turn(2, 1) : turn(1, pairs);
}

inline void rope_token(const Rope& rope, uint32_t token, float* scratch) {
  const int64_t columns = rope.columns;
  const uint64_t angles = rope.rotation.angles_of(token);
  const bool widens = rope.x.type != FloatType::kF32, narrows = rope.out.type != FloatType::kF32;
  for (uint32_t head = 0; head < rope.heads; ++head) {
    const int64_t at = (int64_t{token} * rope.heads + head) * columns;
    const float* from = widens ? scratch : static_cast<const float*>(rope.x.data) + at;
    float* to = narrows ? scratch + columns : static_cast<float*>(rope.out.data) + at;
    if (widens) widen_row(rope.x, at, columns, scratch);
    if (2 * rope.rotation.pairs < columns) memcpy(to, from, columns * sizeof(float));
    turn_pairs(rope.rotation, angles, from, to);
    if (narrows) narrow_row(to, columns, rope.out, at);
  }
}

}  // namespace jaxggml::cpu::inline JAXGGML_TARGET
