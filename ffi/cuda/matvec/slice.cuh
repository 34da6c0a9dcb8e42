// The rows of one of the matvec's thread blocks.
#pragma once

#include "cuda/matvec/pass.h"

namespace jaxggml::cuda {

struct Slice {
  JAXGGML_FN Slice(const MatvecPass& pass, uint32_t number)
      : is_last(number == pass.last_slice),
        first_row(number * pass.band_pairs.count),
        pairs(pass.slice_pairs + (number < pass.long_slices ? pass.band_pairs.count : 0) -
              (is_last ? pass.missing_pairs : 0)),
        tiles(ceil_div<uint32_t>(pairs * pass.row_spans.count, kHalfTileSpans)) {}

  // The matrix's row for one half of one of the slice's pairs.
  JAXGGML_FN uint32_t row_of(const MatvecPass& pass, uint32_t pair, uint32_t half) const {
    return first_row + pair + pass.band_pairs.divmod(pair).quotient * pass.skipped_pairs +
           half * pass.second_half;
  }

  bool is_last;
  uint32_t first_row;
  uint32_t pairs;
  uint32_t tiles;  // Of each matrix.
};

}  // namespace jaxggml::cuda
