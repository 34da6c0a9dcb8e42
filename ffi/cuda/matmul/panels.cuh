// The order of the activations in a panel.
//
// A token's part of a panel is eight chunks of four words, swizzled as `wgmma` expects. Each of a
// row's four threads has weights for eight of those words. For `mma`, which reads them itself,
// thread t's are chunks 2t and 2t + 1. For `wgmma`, they are interleaved: word t of every chunk.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "cuda/matmul/pass.h"

namespace jaxggml::cuda {

// The first column that thread 0 gives to a bfloat16 `panel`. Those of the other threads follow a
// share apart.
JAXGGML_FN uint32_t first_column(uint32_t panel, uint32_t share_values) {
  const uint32_t before = 16 * panel, in_share = before & (share_values - 1);
  return 4 * (before - in_share) + in_share;
}

struct ChunkPlace {
  uint32_t panel, chunk;
};

// Where `mma` has the eight bfloat16 values from `column` on.
JAXGGML_FN ChunkPlace place_of(uint32_t column, uint32_t share_values) {
  const uint32_t share = column / share_values, in_share = column % share_values;
  return {(share / 4 * share_values + in_share) / 16, share % 4 * 2 + in_share / 8 % 2};
}

JAXGGML_FN uint32_t swizzle(uint32_t chunk, uint32_t token) { return chunk ^ token % 8; }

JAXGGML_FN uint32_t bfloat_pair(float low, float high) {
  return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
}

// Neighbouring activations, as one load brings them.
template <class T, int kCount>
struct alignas(std::min<size_t>(16, kCount * sizeof(T))) Values {
  T values[kCount];

  JAXGGML_FN float operator[](int i) const { return static_cast<float>(values[i]); }

  JAXGGML_FN uint32_t bfloat_word(int i) const {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return bits_as<std::array<uint32_t, kCount / 2>>(*this)[i];
    }
    return bfloat_pair((*this)[2 * i], (*this)[2 * i + 1]);
  }
};

#pragma nv_exec_check_disable
template <class Visitor>
__host__ JAXGGML_FN void visit_float_type(FloatType type, Visitor visitor) {
  if (type == FloatType::kBF16) {
    visitor(__nv_bfloat16{});
  } else if (type == FloatType::kF16) {
    visitor(__half{});
  } else {
    visitor(float{});
  }
}

}  // namespace jaxggml::cuda
