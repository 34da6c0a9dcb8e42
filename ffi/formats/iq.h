// Conventions that the IQ1, IQ2 and IQ3 formats share.
#pragma once

#include "formats/format.h"

namespace jaxggml::inline JAXGGML_TARGET {

// Their small scales stand for odd numbers.
JAXGGML_FN float odd_scale(float d, int scale) { return d * (2 * scale + 1); }

// Of eight signs, seven are stored; the eighth makes the count of negative values even.
JAXGGML_FN uint32_t with_parity(uint32_t seven) {
  return (seven + (count_bits(seven) << 7)) & 0xFF;
}

// Applies a word of four 7-bit sign fields under a 4-bit scale.
JAXGGML_FN Run with_signs_and_scale(Lanes magnitudes, uint32_t word, float d) {
  const auto signs = [&](int i) { return with_parity(bit_field(word, 7 * i, 7)); };
  return {negate_where(magnitudes, signs), {odd_scale(d, word >> 28)}};
}

#ifndef __CUDACC__
// The same conventions for the eight runs of a span at once.

JAXGGML_FN EightFloats odd_scales(float d, EightInts scales) {
  return d * to_floats(scales + scales + 1);
}

// Sixteen 4-bit scales, in eighths of the block's first half.
JAXGGML_FN SpanScales nibble_scales(Block block, int at) {
  const auto part = [&](int at) {
    return odd_scales(block.f16(0) / 8, bit_fields(block.u32(at), 4));
  };
  return {{part(at), part(at + 4)}};
}

// Makes the top bit of each byte, which is clear, the parity of the others.
JAXGGML_FN EightInts with_parities(EightInts sevens) {
  EightInts parities = sevens ^ sevens << 4;
  parities ^= parities << 2;
  parities ^= parities << 1;
  return sevens | (parities & ~0x7F7F7F7F);
}

JAXGGML_FN EightInts signs_of_sevens(EightInts words) {
  const auto byte = [&](int i) { return words << i & 0x7F << 8 * i; };
  return with_parities(byte(0) | byte(1) | byte(2) | byte(3));
}

// Loading a lane from memory is cheaper than extracting it from a register.
class StoredWords {
 public:
  StoredWords() = default;

  JAXGGML_FN explicit StoredWords(EightInts words) { store(words); }

  JAXGGML_FN void store(EightInts words) {
    memcpy(words_, &words, sizeof words);
    asm("" : "+m"(words_));
  }

  JAXGGML_FN uint32_t operator[](int i) const { return words_[i]; }

 private:
  alignas(32) uint32_t words_[8];
};

// Each run has kEntries indices, and a bit for each value: its sign or, in IQ1, its shift.
template <class F, int kEntries>
class GridRuns {
 public:
  static constexpr bool kStoresIndices = true;

  JAXGGML_FN GridRuns(auto index, EightInts bits) : bits_(bits) {
    JAXGGML_UNROLL
    for (int i = 0; i < kEntries; ++i) indices_[i].store(index(i));
  }

  JAXGGML_FN Lanes operator()(int run) const {
    const Block block{{nullptr, F::grid()}};
    const auto index = [&](int i) -> size_t { return indices_[i][run]; };
    const Lanes entries = kEntries == 4 ? block.grid8(index) : block.grid4(index);
    return F::kSigned ? negate_lanes(entries, bits_[run]) : entries | spread_bits(bits_[run], 1);
  }

 private:
  StoredWords indices_[kEntries], bits_;
};
#endif

}  // namespace jaxggml::inline JAXGGML_TARGET
