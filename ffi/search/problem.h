// Describes a call that quantizes by searching for the best scales. Only the CPU does this.
#pragma once

#include "core/numeric.h"

namespace jaxggml {

// x[rows, columns] -> out[rows, row_bytes]
struct Search {
  InputFloats x;
  const float* importance = nullptr;  // [rows / matrix_rows, columns]
  uint8_t* out = nullptr;
  int32_t type = 0;
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t matrix_rows = 1;
};

// Encodes the blocks that hold the values from `first` up to `end`.
using SearchKernel = void (*)(const Search& search, int64_t first, int64_t end);

// Null where a format has none.
struct SearchKernels {
  SearchKernel search = nullptr;
  SearchKernel direct = nullptr;  // A faster way to the bytes of the format's own `encode`.
};

}  // namespace jaxggml
