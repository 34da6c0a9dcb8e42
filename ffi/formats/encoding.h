// Steps that the encoders of 32-value blocks share.
//
// Encoders give ggml's bytes only if each operation rounds on its own, so the files that call them
// are compiled without fused multiply-add. A NaN makes its block's scale NaN.
#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// The first value of the largest magnitude, with its sign.
JAXGGML_FN float signed_peak(const float* x) {
  float peak = 0;
  for (int i = 0; i < 32; ++i) peak = fabsf(x[i]) > fabsf(peak) || x[i] != x[i] ? x[i] : peak;
  return peak;
}

JAXGGML_FN float inverse_or_zero(float d) { return d == 0 ? 0 : 1 / d; }

// Clamps before it converts, so that it is defined for every input.
JAXGGML_FN int truncate_into(float x, int low, int high) {
  return x > high ? high : x >= low ? static_cast<int>(x) : low;
}

// Codes in [0, 2 · zero), with the peak at code 0. Returns the step.
JAXGGML_FN float round_centered(const float* x, int zero, uint8_t* codes) {
  const float d = signed_peak(x) / -zero, inverse = inverse_or_zero(d);
  for (int i = 0; i < 32; ++i) {
    codes[i] = truncate_into(x[i] * inverse + (zero + 0.5f), 0, 2 * zero - 1);
  }
  return d;
}

struct StepAndLowest {
  float d, lowest;
};

// Codes in [0, top], spread evenly from the lowest value to the highest.
JAXGGML_FN StepAndLowest round_from_lowest(const float* x, int top, uint8_t* codes) {
  float lowest = x[0], highest = x[0];
  for (int i = 1; i < 32; ++i) {
    lowest = x[i] < lowest || x[i] != x[i] ? x[i] : lowest;
    highest = x[i] > highest ? x[i] : highest;
  }
  const float d = (highest - lowest) / top, inverse = inverse_or_zero(d);
  for (int i = 0; i < 32; ++i) codes[i] = truncate_into((x[i] - lowest) * inverse + 0.5f, 0, top);
  return {d, lowest};
}

// One 16-bit store: asked for a half's low byte, CUDA 13.0 converts its value to a byte instead.
JAXGGML_FN void put_half(uint8_t* out, float x) {
  *reinterpret_cast<uint16_t*>(out) = float_to_half(x);
}

JAXGGML_FN void put_nibbles(uint8_t* out, const uint8_t* codes) {
  for (int i = 0; i < 16; ++i) out[i] = (codes[i] & 15) | codes[16 + i] << 4;
}

JAXGGML_FN void put_fifth_bits(uint8_t* out, const uint8_t* codes) {
  uint32_t bits = 0;
  for (int i = 0; i < 32; ++i) bits |= static_cast<uint32_t>(codes[i] >> 4) << i;
  for (int i = 0; i < 4; ++i) out[i] = bits >> 8 * i;
}

// The body of `quantize`, for one block.
template <Encodable F>
JAXGGML_FN void encode_block(InputFloats x, int64_t block, uint8_t* out) {
  float values[F::kValues];
  for (int i = 0; i < F::kValues; ++i) values[i] = x[block * F::kValues + i];
  F::encode(values, out + block * F::kBytes);
}

}  // namespace jaxggml::inline JAXGGML_TARGET
