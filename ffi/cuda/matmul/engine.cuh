// The code that the two tensor-core engines, in mma.cuh and wgmma.cuh, have in common.
//
// An engine holds a warp's sums: 16 rows by kTokens. Lane 4g + t has rows g and g + 8, its
// lower and upper row, and of every 8 tokens the pair from 2t: four sums, the lower row's first.
// A kernel has engines of a few widths, and takes the narrowest that covers a tile. What an
// engine reads past a tile's tokens is dropped with its sums.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "cuda/matmul/pass.h"
#include "cuda/ptx.cuh"
#include "cuda/registers.cuh"

namespace jaxggml::cuda {

// A thread's weights for one panel, which takes four instructions.
struct PanelWeights {
  uint32_t lower[8], upper[8];

  struct Fragment {
    uint32_t words[4];
  };

  JAXGGML_FN Fragment operator[](int i) const {
    return {lower[2 * i], upper[2 * i], lower[2 * i + 1], upper[2 * i + 1]};
  }
};

// FP8 tensor cores sum with about 14 bits, so each panel starts from zero and is added in float32.
// A panel is as wide as a scale's tile, so that is also where the tile scales go.
struct PanelScales {
  float lower, upper;

  template <int kCount>
  JAXGGML_FN void add(float* sums, const float (&panel_sums)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      sums[i] = fmaf(panel_sums[i], i % 4 < 2 ? lower : upper, sums[i]);
    }
  }
};

template <int kFirst, int... kRest>
struct Widths {
  static constexpr std::array<int, 1 + sizeof...(kRest)> kAll = {kFirst, kRest...};
  static constexpr int kMost = std::max({kFirst, kRest...});
  static_assert(kAll.size() <= kMostWidths);

  // Calls `body(index, width)` for each width, widest first.
  JAXGGML_FN static void for_each(auto body, uint32_t index = 0) {
    if constexpr (sizeof...(kRest) > 0) Widths<kRest...>::for_each(body, index + 1);
    body(index, std::integral_constant<int, kFirst>{});
  }
};

}  // namespace jaxggml::cuda
