// Steps that the encoders of 32-value blocks share.
//
// Encoders give ggml's bytes only if each operation rounds on its own, so the files that call them
// are compiled without fused multiply-add. A NaN makes its block's scale NaN.
#pragma once

#include "formats/fitting.h"

namespace jaxggml::inline JAXGGML_TARGET {

// As integers, magnitudes keep their order, and NaN is above all.
JAXGGML_FN int32_t magnitude_bits(float x) { return bits_as<int32_t>(x) & INT32_MAX; }

JAXGGML_FN float largest_magnitude(const Fragment& x) {
  const auto larger = [](int32_t a, int32_t b) { return a > b ? a : b; };
  int32_t most = 0;
  for (const float value : x.values) most = larger(most, magnitude_bits(value));
  return bits_as<float>(EncoderGroup::fold(most, larger));
}

// The first value of the largest magnitude, with its sign unless it is zero.
JAXGGML_FN float signed_peak(const Fragment& x) {
  const auto smaller = [](int32_t a, int32_t b) { return a < b ? a : b; };
  const float peak = largest_magnitude(x);
  int32_t first = INT32_MAX;  // Its place, then its sign.
  for (int i = 0; i < Fragment::kCount; ++i) {
    const int32_t key = 2 * Fragment::place_of(i) + (x[i] < 0);
    first = smaller(first, magnitude_bits(x[i]) == magnitude_bits(peak) ? key : INT32_MAX);
  }
  return EncoderGroup::fold(first, smaller) & 1 ? -peak : peak;
}

JAXGGML_FN float inverse_or_zero(float d) { return d == 0 ? 0 : 1 / d; }

// Clamps before it converts, so that it is defined for every input.
JAXGGML_FN int truncate_into(float x, int low, int high) {
  const float raised = x >= low ? x : low;
  return static_cast<int>(raised < high ? raised : high);
}

// Codes in [0, 2 · zero), with the peak at or near code 0. Returns the step.
JAXGGML_FN float round_centered(const Fragment& x, int zero, Fit fit, FragmentCodes codes) {
  if (fit == Fit::kLeastSquares) return fit_centered(x, zero, codes);
  const float d = signed_peak(x) / -zero, inverse = inverse_or_zero(d);
  for (int i = 0; i < Fragment::kCount; ++i) {
    codes[i] = truncate_into(x[i] * inverse + (zero + 0.5f), 0, 2 * zero - 1);
  }
  return d;
}

// Codes in [0, top], spread evenly from the lowest value to the highest.
JAXGGML_FN StepAndLowest round_from_lowest(const Fragment& x, int top, Fit fit,
                                           FragmentCodes codes) {
  const float lowest = x.fold([](float a, float b) { return b < a || b != b ? b : a; });
  const float highest = x.fold([](float a, float b) { return b > a ? b : a; });
  if (fit == Fit::kLeastSquares) return fit_between(x, lowest, highest, top, codes);
  const float d = (highest - lowest) / top, inverse = inverse_or_zero(d);
  for (int i = 0; i < Fragment::kCount; ++i) {
    codes[i] = truncate_into((x[i] - lowest) * inverse + 0.5f, 0, top);
  }
  return {d, lowest};
}

// One 16-bit store: asked for a half's low byte, CUDA 13.0 converts its value to a byte instead.
JAXGGML_FN void put_half(uint8_t* out, float x) {
  if (EncoderGroup::rank() == 0) *reinterpret_cast<uint16_t*>(out) = float_to_half(x);
}

JAXGGML_FN void put_nibbles(uint8_t* out, const FragmentCodes codes) {
  for (int i = 0; i < Fragment::kStretch; ++i) {
    out[Fragment::place_of(i)] = (codes[i] & 15) | codes[Fragment::kStretch + i] << 4;
  }
}

JAXGGML_FN void put_fifth_bits(uint8_t* out, const FragmentCodes codes) {
  uint32_t bits = 0;
  for (int i = 0; i < Fragment::kCount; ++i) {
    bits |= static_cast<uint32_t>(codes[i] >> 4) << Fragment::place_of(i);
  }
  bits = EncoderGroup::fold(bits, [](uint32_t a, uint32_t b) { return a | b; });
  for (int i = EncoderGroup::rank(); i < 4; i += EncoderGroup::kSize) out[i] = bits >> 8 * i;
}

}  // namespace jaxggml::inline JAXGGML_TARGET
