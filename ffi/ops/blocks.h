// From the arrays of a step to the kernels' views of weights, scales and scratch.
#pragma once

#include "core/problems.h"
#include "core/sequences.h"
#include "plan/arrays.h"

namespace jaxggml {

struct BlockSize {
  int values, bytes;
  bool encodable;
};

BlockSize block_size(int64_t type);

// For the matrices of `blocks`. Both give an empty struct for an absent array.
Scale scale_of(const Array& scale, const Blocks& blocks);
Stack stack_of(const Blocks& blocks);

inline Workspace workspace_of(const Array& bytes) {
  return {bytes.as<uint8_t>(), size_t(bytes.bytes())};
}

inline PerSequence per_sequence(const Array& numbers, int32_t otherwise = 0) {
  return {numbers.as<const int32_t>(), numbers.count > 1, otherwise};
}

// Of a cache `[pages, page size, heads, columns]`, whose table may be absent.
inline Pages pages_of(const Array& table, const Blocks& cache, uint32_t sequences) {
  const int32_t per_sequence = table ? narrow(table.shape.back()) : 1;
  const int32_t count = narrow(cache.data.shape[0]), size = narrow(cache.data.shape[1]);
  require(table || uint32_t(count) == sequences, "the cache must hold every sequence");
  narrow(table.count), narrow(int64_t{per_sequence} * size), narrow(int64_t{count} * size);
  return {table.as<const int32_t>(), uint32_t(per_sequence), uint32_t(count), uint32_t(size)};
}

// Of a step with the labels "rows", "T" and "B", and `query_starts`.
TokenLayout layout_of(const auto& step, const Array& lengths) {
  const auto& size = step.size;
  const int64_t sequences = step.query_starts ? size.bounds - 1 : size.rows;
  require(!step.query_starts || (size.rows == 1 && sequences > 0 && !lengths),
          "ragged tokens lie in one row, and have no lengths");
  require(!size.B.is_known || size.B == sequences, "the operands disagree on the sequences");
  return {bool(step.query_starts),          step.query_starts.template as<const int32_t>(),
          per_sequence(lengths, INT32_MAX), uint32_t(narrow(sequences)),
          narrow(size.rows * size.T),       uint32_t(size.T)};
}

}  // namespace jaxggml
