// A matrix of 16-bit floats in shared memory, as an operand of `mma`.
#pragma once

#include "cuda/mma_ptx.cuh"
#include "cuda/panel.h"

namespace jaxggml::cuda {

// Each method takes the 16 rows from `row` and the 16 columns from `column`, both multiples of 16.
template <uint32_t kRows, Factors kFactors = Factors::kBfloat>
struct SwizzledTile {
  static constexpr uint32_t kPanelBytes = kRows * kPanelRowBytes;

  uint32_t address;

  // Where a row has its chunk of eight columns.
  JAXGGML_FN static uint32_t offset_of(uint32_t row, uint32_t chunk) {
    return chunk / 8 * kPanelBytes + row * kPanelRowBytes + 16 * swizzle(chunk % 8, row);
  }

  // As the left operand.
  template <bool kTransposed = false>
  JAXGGML_FN void load(uint32_t (&words)[4], uint32_t row, int column) const {
    const uint32_t lane = threadIdx.x % 32;
    ptx::load_matrices<kTransposed>(words, at(row, column, lane % 16, lane / 16));
  }

  // As two right operands, of eight rows each, for a product with this matrix transposed.
  JAXGGML_FN void load_right(uint32_t (&words)[4], uint32_t row, int column) const {
    const uint32_t lane = threadIdx.x % 32;
    ptx::load_matrices(words, at(row, column, lane / 16 * 8 + lane % 8, lane / 8 % 2));
  }

  // d += a · this, for eight sums in each lane.
  JAXGGML_FN void multiply(float* d, const uint32_t* a, uint32_t row, int column) const {
    uint32_t b[4];
    load</*kTransposed=*/true>(b, row, column);
    ptx::mma<kFactors>(d, a, b);
    ptx::mma<kFactors>(d + 4, a, b + 2);
  }

  // d += a · thisᵀ.
  JAXGGML_FN void multiply_transposed(float* d, const uint32_t* a, uint32_t row, int column) const {
    uint32_t b[4];
    load_right(b, row, column);
    ptx::mma<kFactors>(d, a, b);
    ptx::mma<kFactors>(d + 4, a, b + 2);
  }

 private:
  // Of this lane's row, and its first or second chunk. The other terms stay apart, since they are
  // constants that fold into the instruction.
  JAXGGML_FN uint32_t at(uint32_t row, int column, uint32_t own_row, uint32_t second) const {
    return address + column / kPanelColumns * kPanelBytes + row * kPanelRowBytes +
           offset_of(own_row, column / 8 % 8 | second);
  }
};

}  // namespace jaxggml::cuda
