// One row of soft_max. Part of kernels.cc.
#pragma once

#include "core/soft_max.h"
#include "cpu/float_math.h"

namespace jaxggml::cpu::inline JAXGGML_TARGET {

inline void write_logits(const SoftMax& s, uint32_t row, SoftMax::Places places,
                         float* __restrict z) {
  const int64_t length = s.length, first = row * length;
  s.x.specialize([&](InputFloats x) {
    for (int64_t i = 0; i < length; ++i) z[i] = s.scale * x[first + i];
  });
  if (const float slope = s.slope_at(places); s.bias_length > 1) {
    s.bias.specialize([&](InputFloats bias) {
      for (int64_t i = 0; i < length; ++i) {
        z[i] = biased(z[i], slope, bias[places.bias * length + i]);
      }
    });
  } else if (s.bias.data) {
    const float term = s.bias[places.bias];
    for (int64_t i = 0; i < length; ++i) z[i] = biased(z[i], slope, term);
  }
  if (s.mask_length > 1) {
    const uint8_t* shown = s.mask + places.mask * length;
    for (int64_t i = 0; i < length; ++i) z[i] = shown[i] ? z[i] : -INFINITY;
  } else if (s.mask && !s.mask[places.mask]) {
    for (int64_t i = 0; i < length; ++i) z[i] = -INFINITY;
  }
}

inline void write_results(const SoftMax& s, uint32_t row, const float* __restrict weights,
                          float factor) {
  const int64_t length = s.length, first = row * length;
  const OutputFloats out = s.out;
  int64_t i = 0;
#ifdef JAXGGML_AVX2
  for (; out.type == FloatType::kF16 && i + kWidth <= length; i += kWidth) {
    const __m128i halves =
        _mm256_cvtps_ph(factor * load<Floats>(weights + i), _MM_FROUND_TO_NEAREST_INT);
    memcpy(static_cast<uint16_t*>(out.data) + first + i, &halves, sizeof halves);
  }
#endif
  for (; i < length; ++i) out.store(first + i, factor * weights[i]);
}

inline void soft_max_row(const SoftMax& s, uint32_t row, float* z) {
  const SoftMax::Places places = s.places_of(row);
  write_logits(s, row, places, z);
  int64_t end = s.length;
  while (end % kWidth) z[end++] = -INFINITY;

  const Floats sink = splat(s.sink_at(places));
  Floats peaks = larger(sink, splat(kLowestPeak));
  for (int64_t i = 0; i < end; i += kWidth) peaks = larger(load<Floats>(z + i), peaks);
  const float peak = largest(peaks);

  // In stretches, so that a long row's small terms are not lost beside its running sum.
  constexpr int64_t kStretch = 256;
  double sum = exponential(sink - peak)[0];
  for (int64_t first = 0; first < end; first += kStretch) {
    Floats sums{};
    for (int64_t i = first; i < end && i < first + kStretch; i += kWidth) {
      const Floats weights = exponential(load<Floats>(z + i) - peak);
      store(z + i, weights);
      sums += weights;
    }
    sum += total(sums);
  }
  write_results(s, row, z, sum == 0 ? 0 : 1 / sum);
}

}  // namespace jaxggml::cpu::inline JAXGGML_TARGET
