// From the arrays of a step to the kernels' views of weights, scales and scratch.
#pragma once

#include "core/attention.h"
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

}  // namespace jaxggml
