// Rotary position embeddings, for `rope` and `rope_store`.
#pragma once

#include "core/numeric.h"

namespace jaxggml {

// Which of a head's columns turn together, and by what angles.
struct Rotation {
  const float *cos = nullptr, *sin = nullptr;  // [sequences or 1, tokens, pairs]
  FastDivisor angle_rows;
  uint32_t pairs = 0;
  uint32_t start = 0;
  bool interleaved = false;  // Whether a pair is two neighbours, or one from each half.

  // Where the angles start, for a token that is numbered through all sequences.
  JAXGGML_FN uint64_t angles_of(uint32_t token) const {
    return uint64_t{angle_rows.divmod(token).remainder} * pairs;
  }

  // `which` is 0 or 1.
  JAXGGML_FN uint32_t column_of(uint32_t pair, uint32_t which) const {
    return start + (interleaved ? 2 * pair + which : pair + which * pairs);
  }

  // Of the columns that do not turn, the one with this number.
  JAXGGML_FN uint32_t still_column(uint32_t index) const {
    return index < start ? index : index + 2 * pairs;
  }
};

struct Rope {
  InputFloats x;  // [tokens, heads, columns], as is `out`.
  OutputFloats out;
  Rotation rotation;
  uint32_t tokens = 0, heads = 0, columns = 0;
};

}  // namespace jaxggml
