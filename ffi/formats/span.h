// Reads 256 values, a span, with a lane for each of its eight runs. For CPUs, on which taking
// scales and codebook indices apart one run at a time costs more than the multiplication does.
#pragma once

#include "lanes/eights.h"

namespace jaxggml::inline JAXGGML_TARGET {

// A format whose groups have 32 values fills only the first eight of each.
struct SpanScales {
  EightFloats scale[2], min[2];
};

// Eight consecutive int8, uint16 or int32 numbers.
JAXGGML_FN EightInts bytes(Block span, int at) {
  return widen_bytes(load<uint64_t>(span.data + at));
}
JAXGGML_FN EightInts shorts(Block span, int at) {
  return widen_shorts(load<EightShorts>(span.data + at));
}
JAXGGML_FN EightInts words(Block span, int at) { return load<EightInts>(span.data + at); }

// The first or the second word of eight pairs.
JAXGGML_FN EightInts alternate_words(Block span, int at, int which) {
  return every_other(words(span, at), words(span, at + 32), which);
}

// Eight halves, `pitch` bytes apart.
JAXGGML_FN EightFloats halves(Block span, int at, int pitch) {
  return widen_halves(
      eight<EightShorts>([&](int i) -> uint16_t { return span.u16(at + i * pitch); }));
}

JAXGGML_FN EightInts bit_field(EightInts words, int from, int width) {
  return words >> from & ((1 << width) - 1);
}

// Eight consecutive fields of a word.
JAXGGML_FN EightInts bit_fields(uint32_t word, int width) {
  const EightInts places = {0, 1, 2, 3, 4, 5, 6, 7};
  return (static_cast<int32_t>(word) + EightInts{}) >> places * width & ((1 << width) - 1);
}

JAXGGML_FN EightFloats to_floats(EightInts x) { return __builtin_convertvector(x, EightFloats); }
JAXGGML_FN uint64_t u64(Block block, int at) { return load<uint64_t>(block.data + at); }
JAXGGML_FN uint64_t in_every_byte(uint8_t byte) { return byte * 0x0101010101010101u; }

}  // namespace jaxggml::inline JAXGGML_TARGET
