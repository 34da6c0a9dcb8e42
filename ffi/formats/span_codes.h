// The codes of 256 values, for CPUs: `span_codes(format, span)(run)`.
//
// Any format gets them from its `decode`. With a codebook, picking the indices and signs apart
// takes longer than the rest, so those overloads do it for all eight runs at once.
#pragma once

#include "formats/span.h"

namespace jaxggml::inline JAXGGML_TARGET {

template <Blocked F>
struct DecodedRuns {
  const uint8_t* blocks;

  JAXGGML_FN Lanes operator()(int run) const { return run_at<F>(blocks, run).codes; }
};

template <Blocked F>
JAXGGML_FN auto span_codes(F, Block span) {
  return DecodedRuns<F>{span.data};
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
template <Blocked F, int kEntries>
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

template <OneOf<IQ1_S> F>
JAXGGML_FN auto span_codes(F, Block block) {
  const EightInts low = words(block, 2), high = shorts(block, 34);
  const auto index = [&](int i) {
    return bit_field(low, 8 * i, 8) | bit_field(high, 3 * i, 3) << 8;
  };
  return GridRuns<F, 4>(index, (high >> 15) - 1);
}

template <OneOf<IQ1_M> F>
JAXGGML_FN auto span_codes(F, Block block) {
  const EightInts low = words(block, 0), high = shorts(block, 32);
  const auto index = [&](int i) {
    return bit_field(low, 8 * i, 8) | bit_field(high, 4 * i, 3) << 8;
  };
  const auto up = [&](int i) { return ((high & 8 << 4 * i) == 0) & 0xFF << 8 * i; };
  return GridRuns<F, 4>(index, up(0) | up(1) | up(2) | up(3));
}

template <OneOf<IQ2_XXS> F>
JAXGGML_FN auto span_codes(F, Block block) {
  const auto index = [&, low = alternate_words(block, 2, 0)](int i) {
    return bit_field(low, 8 * i, 8);
  };
  return GridRuns<F, 4>(index, signs_of_sevens(alternate_words(block, 2, 1)));
}

template <OneOf<IQ2_XS> F>
JAXGGML_FN auto span_codes(F, Block block) {
  const EightInts pairs[2] = {alternate_words(block, 2, 0), alternate_words(block, 2, 1)};
  const auto index = [&](int i) { return bit_field(pairs[i / 2], i % 2 * 16, 9); };
  const auto signs = [&](int i) { return bit_field(pairs[i / 2], i % 2 * 16 + 9, 7) << 8 * i; };
  return GridRuns<F, 4>(index, with_parities(signs(0) | signs(1) | signs(2) | signs(3)));
}

template <OneOf<IQ2_S> F>
JAXGGML_FN auto span_codes(F, Block block) {
  const EightInts low = words(block, 2), high = bytes(block, 66);
  const auto index = [&](int i) {
    return bit_field(low, 8 * i, 8) | bit_field(high, 2 * i, 2) << 8;
  };
  return GridRuns<F, 4>(index, words(block, 34));
}

// Its indices are whole bytes, which need no picking apart.
template <OneOf<IQ3_XXS> F>
JAXGGML_FN auto span_codes(F, Block block) {
  return [block, signs = StoredWords(signs_of_sevens(words(block, 66)))](int run) {
    const auto index = [&](int i) -> size_t { return block.data[2 + 8 * run + i]; };
    return negate_lanes(block.grid4(index), signs[run]);
  };
}

template <OneOf<IQ3_S> F>
JAXGGML_FN auto span_codes(F, Block block) {
  const EightInts low[2] = {alternate_words(block, 2, 0), alternate_words(block, 2, 1)};
  const auto index = [&, high = bytes(block, 66)](int i) {
    return bit_field(low[i / 4], i % 4 * 8, 8) | bit_field(high, i, 1) << 8;
  };
  return GridRuns<F, 8>(index, words(block, 74));
}

}  // namespace jaxggml::inline JAXGGML_TARGET
