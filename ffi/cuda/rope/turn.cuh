// A thread's part of a rotation: a *group* of kCount neighbouring columns of one head.
#pragma once

#include "core/rope.h"
#include "cuda/floats.cuh"

namespace jaxggml::cuda {

// No group of eight then lies across the edge of the pairs, or of their first half.
inline bool turns_in_eights(const Rotation& rotation, int64_t columns) {
  return (columns | rotation.start | rotation.pairs) % 8 == 0;
}

template <int kCount>
class Turn {
 public:
  using Group = Values<float, kCount>;

  // It loads the angles, so a kernel can make it before the heads are there.
  JAXGGML_FN Turn(const Rotation& rotation, uint32_t token, uint32_t column)
      : has_whole_pairs_(kCount > 1 && rotation.interleaved) {
    const uint32_t own = column - rotation.start;
    if (turns_ = own < 2 * rotation.pairs; !turns_) return;
    const uint64_t angles = rotation.angles_of(token);
    if (has_whole_pairs_) {
      constexpr int kPairs = ceil_div(kCount, 2);
      const auto cos = load_floats<kPairs>({rotation.cos}, angles + own / 2);
      const auto sin = load_floats<kPairs>({rotation.sin}, angles + own / 2);
#pragma unroll
      for (int i = 0; i < kPairs; ++i) cos_.values[i] = cos[i], sin_.values[i] = sin[i];
      return;
    }
    const int32_t apart = rotation.interleaved ? 1 : rotation.pairs;
    const bool is_second = rotation.interleaved ? own % 2 : own >= rotation.pairs;
    const uint32_t pair = rotation.interleaved ? own / 2 : own - is_second * apart;
    distance_ = is_second ? -apart : apart;
    cos_ = load_floats<kCount>({rotation.cos}, angles + pair);
    sin_ = load_floats<kCount>({rotation.sin}, angles + pair);
  }

  // In columns, to the group with the partners. It is 0 if this one needs no other.
  JAXGGML_FN int32_t distance() const { return distance_; }

  JAXGGML_FN Group apply(const Group& x, const Group& partners) const {
    if (!turns_) return x;
    Group turned;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float other = x[(i ^ 1) % kCount];
      turned.values[i] =
          has_whole_pairs_
              ? fmaf(x[i], cos_[i / 2], (i % 2 ? other : -other) * sin_[i / 2])
              : fmaf(x[i], cos_[i], (distance_ < 0 ? partners[i] : -partners[i]) * sin_[i]);
    }
    return turned;
  }

 private:
  const bool has_whole_pairs_;
  bool turns_;
  int32_t distance_ = 0;
  Group cos_ = {}, sin_ = {};
};

}  // namespace jaxggml::cuda
