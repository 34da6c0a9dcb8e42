// How threads cooperate to encode a block of 32 values: each holds a fragment of the block.
#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// The threads that encode one block: eight neighbouring lanes of a warp, or one thread on CPU. All
// groups of a warp must reach these calls together, though a whole group may have exited.
struct EncoderGroup {
#ifdef __CUDACC__
  static constexpr int kSize = 8;
  JAXGGML_FN static int rank() { return threadIdx.x % kSize; }
  JAXGGML_FN static auto of_member(auto own, int rank) {
    return __shfl_sync(~0u, own, rank, kSize);
  }
#else
  static constexpr int kSize = 1;
  JAXGGML_FN static int rank() { return 0; }
  JAXGGML_FN static auto of_member(auto own, int) { return own; }
#endif

  // Joins the members' values in the order of their ranks, and gives each the result.
  template <class T>
  JAXGGML_FN static T fold(T own, auto join) {
    JAXGGML_UNROLL
    for (int distance = 1; distance < kSize; distance *= 2) {
      const T other = of_member(own, rank() ^ distance);
      own = rank() & distance ? join(other, own) : join(own, other);
    }
    return own;
  }
};

// One thread's values of the block. It has the same range of both halves, since a byte of nibbles
// holds one value from each.
struct Fragment {
  static constexpr int kCount = kRunValues / EncoderGroup::kSize;
  static constexpr int kStretch = kCount / 2;

  float values[kCount];

  JAXGGML_FN float operator[](int i) const { return values[i]; }

  JAXGGML_FN static int place_of(int i) {
    return i / kStretch * 16 + EncoderGroup::rank() * kStretch + i % kStretch;
  }

  // Joins all 32 values, earlier ones on the left. `join` must be associative.
  JAXGGML_FN float fold(auto join) const {
    float low = values[0], high = values[kStretch];
    for (int i = 1; i < kStretch; ++i) {
      low = join(low, values[i]);
      high = join(high, values[kStretch + i]);
    }
    return join(EncoderGroup::fold(low, join), EncoderGroup::fold(high, join));
  }

  // Shows every member all 32 values, in order.
  JAXGGML_FN void visit_all(auto visit) const {
    for (int half = 0; half < kCount; half += kStretch) {
#ifdef __CUDACC__
#pragma unroll 1
#endif
      for (int member = 0; member < EncoderGroup::kSize; ++member) {
        for (int i = 0; i < kStretch; ++i) visit(EncoderGroup::of_member(values[half + i], member));
      }
    }
  }
};

// How an encoder with evenly spaced codes finds a block's step: from its extremes, as ggml does, or
// by a short search for the least squared error.
enum class Fit { kExtremes, kLeastSquares };

// The codes of one thread's fragment.
using FragmentCodes = uint8_t[Fragment::kCount];

}  // namespace jaxggml::inline JAXGGML_TARGET
