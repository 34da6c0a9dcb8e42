// Describes a soft_max call, and defines its logits and results for both CPU and CUDA.
#pragma once

#include <float.h>

#include "core/numeric.h"

namespace jaxggml {

struct SoftMax {
  static constexpr int kMostAxes = 8;

  // A number for each operand that broadcasts, counted in its own rows.
  struct Places {
    uint32_t mask = 0, bias = 0, slope = 0, sink = 0;
  };

  struct Axis {
    FastDivisor size;
    Places strides;
  };

  InputFloats x;
  OutputFloats out;
  uint32_t rows = 0;
  uint32_t length = 0;
  float scale = 1;

  // All are optional. A row of the mask or the bias has `length` entries, or one for all.
  const uint8_t* mask = nullptr;
  InputFloats bias, slopes, sinks;
  uint32_t mask_length = 1, bias_length = 1;

  int rank = 0;
  Axis axes[kMostAxes];  // All but the last, innermost first.

  JAXGGML_FN Places places_of(uint32_t row) const {
    Places places;
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (int i = 0; i < rank; ++i) {
      const auto [outer, index] = axes[i].size.divmod(row);
      places.mask += index * axes[i].strides.mask;
      places.bias += index * axes[i].strides.bias;
      places.slope += index * axes[i].strides.slope;
      places.sink += index * axes[i].strides.sink;
      row = outer;
    }
    return places;
  }

  JAXGGML_FN float slope_at(Places places) const { return slopes.data ? slopes[places.slope] : 1; }

  JAXGGML_FN float sink_at(Places places) const {
    return sinks.data ? sinks[places.sink] : -INFINITY;
  }
};

// A term of minus infinity hides the logit, even one that is NaN.
JAXGGML_FN float biased(float logit, float slope, float term) {
  const float sum = logit + slope * term;
  return term == -INFINITY ? term : sum;
}

// Where the search for the largest logit starts. No finite logit is lower, and a hidden one minus
// this is minus infinity, not NaN.
inline constexpr float kLowestPeak = -FLT_MAX;

}  // namespace jaxggml
