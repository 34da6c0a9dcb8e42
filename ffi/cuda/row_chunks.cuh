// Moves a few neighbouring values of a row, in a matrix of any width and any float type.
#pragma once

#include "cuda/floats.cuh"

namespace jaxggml::cuda {

// `column` is a multiple of kCount. Past the row's end, the values are zeros.
template <int kCount>
JAXGGML_FN Values<float, kCount> load_chunk(InputFloats from, uint64_t row, uint32_t column,
                                            uint32_t columns) {
  Values<float, kCount> chunk{};
  const uint64_t at = row * columns + column;
  if (columns % kCount == 0) return column < columns ? load_floats<kCount>(from, at) : chunk;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (column + i < columns) chunk.values[i] = from[at + i];
  }
  return chunk;
}

template <int kCount>
JAXGGML_FN void store_chunk(OutputFloats to, uint64_t row, uint32_t column, uint32_t columns,
                            const Values<float, kCount>& chunk) {
  const uint64_t at = row * columns + column;
  if (columns % kCount == 0) {
    if (column < columns) store_floats(to, at, chunk);
    return;
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (column + i < columns) to.store(at + i, chunk[i]);
  }
}

JAXGGML_FN uint4 as_bfloats(const Values<float, 8>& x) {
  return {x.bfloat_word(0), x.bfloat_word(1), x.bfloat_word(2), x.bfloat_word(3)};
}

}  // namespace jaxggml::cuda
