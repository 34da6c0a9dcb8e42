// The SIMD operations that formats are written in. Each instruction set implements them in a
// namespace of its own (JAXGGML_TARGET), so that one binary can hold several.
//
// `Lanes` is 32 bytes, one for each value of a run (32 consecutive values of a block).
//
//   a | b
//   field(lanes, from, width, to = 0)   bits [from, from + width) of each byte, moved to bit `to`
//   spread_bits(word, to)               bit i of `word` as bit `to` of lane i
//   from_words(word)                    lanes 4i to 4i+3 from word(i)
//   negate_where(lanes, signs)          negates lane 8i+j if byte signs(i) has bit j; none is 0
//   trits(lanes, digit)                 base-3 digit digit(i) of lanes 4i to 4i+3, as fractions
//   swap_middle_quarters(lanes)         exchanges lanes 8 to 15 with lanes 16 to 23
//   byte_of(word, i), count_bits(word)
//
// A block is read at byte offsets. An offset is as aligned as the block's size and the read allow.
//
//   u8(at), u16(at), u32(at), f16(at)
//   range4(at), range8(at)              4 or 8 bytes, to be read piecemeal from offset 0
//   bytes(at)                           32 bytes
//   nibbles(at)                         16 bytes: their low nibbles, then their high nibbles
//   lookup_nibbles(at, table)           the same, as indices into 16 int8 values
//   signed_nibbles(at, table)           the same, as signs and magnitudes; on CUDA alone
//   bit_pairs(at)                       8 bytes of four consecutive 2-bit codes
//   grid4(index), grid8(index)          codebook entries index(i), of 4 or 8 values each
#pragma once

#include "core/numeric.h"

namespace jaxggml {

// 16 int8 values, packed four to a word.
struct Table16 {
  uint32_t words[4];

  JAXGGML_FN int operator[](int i) const { return static_cast<int8_t>(words[i / 4] >> i % 4 * 8); }
};

}  // namespace jaxggml

#if defined(__CUDACC__)
#include "lanes/cuda.h"
#elif defined(JAXGGML_AVX2)
#include "lanes/avx2.h"
#elif defined(JAXGGML_NEON)
#include "lanes/neon.h"
#else
#include "lanes/baseline.h"
#endif
