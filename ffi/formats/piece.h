// The body of quantize and set_rows, for one piece of a row.
#pragma once

#include "core/problems.h"
#include "formats/share.h"

namespace jaxggml::inline JAXGGML_TARGET {

template <Encodable F>
class Piece {
 public:
  JAXGGML_FN Piece(const Encoding& encoding, uint32_t row, uint32_t piece)
      : encoding_(encoding), piece_(piece), column_(int64_t{piece} * kRunValues) {
    const int64_t first = row * encoding.columns + column_;
    encoding.x.specialize([&](InputFloats x) {
      for (int i = 0; i < Share::kCount; ++i) x_.values[i] = has(i) ? x[first + x_.place_of(i)] : 0;
    });
  }

  JAXGGML_FN void write_to(uint32_t target) {
    if (encoding_.scale.data) {
      const float factor = encoding_.factor_of(target, column_);
      for (float& value : x_.values) value = factor == 0 ? 0 : value / factor;
    }
    uint8_t* row = encoding_.out + target * encoding_.row_bytes;
    if constexpr (Blocked<F>) {
      static_assert(F::kValues == kRunValues);
      F::encode(x_, row + int64_t{piece_} * F::kBytes);
    } else {
      auto* out = reinterpret_cast<typename F::Storage*>(row) + column_;
      for (int i = 0; i < Share::kCount; ++i) {
        if (has(i)) out[x_.place_of(i)] = F::encode(x_[i]);
      }
    }
  }

 private:
  JAXGGML_FN bool has(int i) const {
    return Blocked<F> || x_.place_of(i) < encoding_.columns - column_;
  }

  const Encoding& encoding_;
  uint32_t piece_;
  int64_t column_;
  Share x_;
};

}  // namespace jaxggml::inline JAXGGML_TARGET
