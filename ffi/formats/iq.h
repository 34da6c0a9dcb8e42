// Conventions that the IQ1, IQ2 and IQ3 formats share.
#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// Their small scales stand for odd numbers.
JAXGGML_FN float odd_scale(float d, int scale) { return d * (2 * scale + 1); }

// Of eight signs, seven are stored; the eighth makes the count of negative values even.
JAXGGML_FN uint32_t with_parity(uint32_t seven) { return seven + (count_bits(seven) << 7); }

// Applies a word of four 7-bit sign fields under a 4-bit scale.
JAXGGML_FN Run with_signs_and_scale(Lanes magnitudes, uint32_t word, float d) {
  const auto signs = [&](int i) { return with_parity(bit_field(word, 7 * i, 7)); };
  return {negate_where(magnitudes, signs), {odd_scale(d, word >> 28)}};
}

}  // namespace jaxggml::inline JAXGGML_TARGET
