// rope_store: normalizes and rotates queries and keys, and writes keys and values to their caches.
#pragma once

#include "core/problems.h"
#include "core/rope.h"
#include "core/sequences.h"

namespace jaxggml {

inline constexpr uint32_t kMostRopeColumns = 1024;  // The declaration has the same limit.

// The queries, the keys or the values.
struct Heads {
  Encoding rows;  // Of [tokens, count, columns]. Queries use only `x` and `columns`.
  Norm norm;
  Rotation rotation;  // Of no pairs, for the values.
  Pages pages;
  uint32_t count = 0;
  uint32_t hadamard_width = 1;  // Above 1, the blocks' steps are also fitted by least squares.
  float hadamard_factor = 1;
};

struct RopeStore {
  enum Kind { kQueries, kKeys, kValues };

  Heads heads[3];
  OutputFloats queries_out;
  TokenLayout layout;
  PerSequence offsets;
  FastDivisor token_heads;  // Of all three kinds.
  uint32_t count = 0;       // Of all heads.

  // Where a token's keys or values go, if anywhere.
  JAXGGML_FN int32_t cell_of(uint32_t token, const Pages& pages) const {
    const auto [sequence, index, is_live] = layout.place_of(token);
    const int64_t position = int64_t{offsets[sequence]} + index;
    const bool exists = is_live && position >= 0 && position <= INT32_MAX;
    return exists ? pages.cell_of(sequence, position) : Pages::kNoCell;
  }
};

}  // namespace jaxggml
