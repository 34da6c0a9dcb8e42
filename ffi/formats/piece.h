// The body of quantize and set_rows, for one piece of a row: up to 32 values.
#pragma once

#include "core/problems.h"
#include "formats/fragment.h"

namespace jaxggml::inline JAXGGML_TARGET {

// How many values a piece has. Only the last of a row of single floats can be short.
template <Encodable F>
JAXGGML_FN int size_of_piece(const Encoding& encoding, uint32_t piece) {
  const bool whole = Blocked<F> || piece + 1 < encoding.pieces.count;
  return whole ? kRunValues : uint32_t(encoding.columns - 1) % kRunValues + 1;
}

// `x` is that of `encoding`, specialized. A short piece repeats its last value.
JAXGGML_FN Fragment read_piece(const Encoding& encoding, InputFloats x, uint32_t row,
                               uint32_t piece, int size) {
  const int64_t first = row * encoding.columns + int64_t{piece} * kRunValues;
  Fragment fragment;
  for (int i = 0; i < Fragment::kCount; ++i) {
    const int place = Fragment::place_of(i);
    fragment.values[i] = x[first + (size == kRunValues || place < size ? place : size - 1)];
  }
  return fragment;
}

template <Encodable F>
inline constexpr int kPieceBytes = kRunValues / F::kValues * F::kBytes;

template <Encodable F>
JAXGGML_FN uint8_t* piece_at(const Encoding& encoding, uint32_t target, uint32_t piece) {
  return encoding.out + target * encoding.row_bytes + int64_t{piece} * kPieceBytes<F>;
}

// Writes the bytes that belong at `piece_at(encoding, target, piece)`.
template <Encodable F>
JAXGGML_FN void write_piece(const Encoding& encoding, Fragment x, uint32_t target, uint32_t piece,
                            int size, uint8_t* to, Fit fit = Fit::kExtremes) {
  if (encoding.scale.data) {
    const float factor = encoding.factor_of(target, int64_t{piece} * kRunValues);
    for (float& value : x.values) value = factor == 0 ? 0 : value / factor;
  }
  if constexpr (requires { F::encode(x, to, fit); }) {
    F::encode(x, to, fit);
  } else if constexpr (Blocked<F>) {
    static_assert(F::kValues == kRunValues);
    F::encode(x, to);
  } else {
    auto* out = reinterpret_cast<typename F::Storage*>(to);
    for (int i = 0; i < Fragment::kCount; ++i) {
      if (Fragment::place_of(i) < size) out[Fragment::place_of(i)] = F::encode(x[i]);
    }
  }
}

}  // namespace jaxggml::inline JAXGGML_TARGET
