// rope_store: normalizes and rotates queries and keys, and writes keys and values to their caches.
#pragma once

#include "core/attention.h"

namespace jaxggml {

inline constexpr uint32_t kMostRopeColumns = 1024;  // The declaration has the same limit.

// The queries, the keys or the values.
struct Heads {
  Encoding rows;  // Of [sequences, tokens, count, columns]. Queries use only `x` and `columns`.
  Norm norm;
  uint32_t count = 0;
  uint32_t turned_pairs = 0;
  uint32_t hadamard_width = 1;  // Above 1, the blocks' steps are also fitted by least squares.
  float hadamard_factor = 1;
};

struct RopeStore {
  enum Kind { kQueries, kKeys, kValues };

  Heads heads[3];
  OutputFloats queries_out;
  const float *cos = nullptr, *sin = nullptr;  // [sequences or 1, tokens, turned_pairs]
  bool angles_per_sequence = false;
  bool interleaved = false;  // Whether a pair is two neighbours, or one from each half.
  PerSequence offsets, lengths;
  FastDivisor tokens;
  FastDivisor token_heads;  // Of all three kinds.
  uint32_t count = 0;       // Of all heads.
};

}  // namespace jaxggml
