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

  Turn() = default;

  // It loads the angles, so a kernel can make it before the heads are there.
  JAXGGML_FN Turn(const Rotation& rotation, uint32_t token, uint32_t column)
      : has_whole_pairs_(kCount > 1 && rotation.interleaved) {
    const uint32_t own = column - rotation.start;
#pragma unroll
    for (float& cos : cos_.values) cos = 1;
    if (turns_ = own < 2 * rotation.pairs; !turns_) return;
    const uint64_t angles = rotation.angles_of(token);
    if (has_whole_pairs_) {
      constexpr int kPairs = ceil_div(kCount, 2);
      const auto cos = load_floats<kPairs>({rotation.cos}, angles + own / 2);
      const auto sin = load_floats<kPairs>({rotation.sin}, angles + own / 2);
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        cos_.values[i] = cos[i / 2], sin_.values[i] = i % 2 ? sin[i / 2] : -sin[i / 2];
      return;
    }
    const int32_t apart = rotation.interleaved ? 1 : rotation.pairs;
    const bool is_second = rotation.interleaved ? own % 2 : own >= rotation.pairs;
    const uint32_t pair = rotation.interleaved ? own / 2 : own - is_second * apart;
    distance_ = is_second ? -apart : apart;
    cos_ = load_floats<kCount>({rotation.cos}, angles + pair);
    sin_ = load_floats<kCount>({rotation.sin}, angles + pair);
#pragma unroll
    for (float& sin : sin_.values) sin = is_second ? sin : -sin;
  }

  // From then on, `apply` first multiplies the head by these. `column` is the constructor's.
  JAXGGML_FN void take_gains(const float* gains, uint32_t column) {
    const Group own = load_floats<kCount>({gains}, column);
    const Group partners = load_floats<kCount>({gains}, column + distance_);
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      cos_.values[i] *= own[i], sin_.values[i] *= partner_of(i, own, partners);
  }

  // In columns, to the group with the partners. It is 0 if this one needs no other.
  JAXGGML_FN int32_t distance() const { return distance_; }

  JAXGGML_FN Group apply(const Group& x, const Group& partners) const {
    Group turned;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      turned.values[i] = fmaf(x[i], cos_[i], turns_ ? partner_of(i, x, partners) * sin_[i] : -0.0f);
    return turned;
  }

 private:
  JAXGGML_FN float partner_of(int i, const Group& own, const Group& partners) const {
    return has_whole_pairs_ ? own[(i ^ 1) % kCount] : partners[i];
  }

  bool has_whole_pairs_, turns_;
  int32_t distance_ = 0;
  // For each column. The sines have the sign with which the partner is added.
  Group cos_, sin_ = {};
};

}  // namespace jaxggml::cuda
