// Reads 256 values, a span, with a lane for each of its eight runs. For CPUs.
#pragma once

#include "formats/format.h"
#include "lanes/eights.h"

namespace jaxggml::inline JAXGGML_TARGET {

// Declared only, since a build may leave formats out.
struct Q4_0;
struct Q4_1;
struct Q5_0;
struct Q5_1;
struct Q8_0;
struct Q2_K;
struct Q3_K;
struct Q4_K;
struct Q5_K;
struct Q6_K;
struct IQ1_S;
struct IQ1_M;
struct IQ2_XXS;
struct IQ2_XS;
struct IQ2_S;
struct IQ3_XXS;
struct IQ3_S;
struct IQ4_NL;
struct IQ4_XS;
struct MXFP4;
struct NVFP4;

template <class F, class... Formats>
concept OneOf = Blocked<F> && (__is_same(F, Formats) || ...);

// Run `index` of the blocks from `blocks`.
template <Blocked F>
JAXGGML_FN Run run_at(const uint8_t* blocks, unsigned index) {
  return F::decode(Block{{blocks + index / F::kRuns * F::kBytes, F::grid()}}, index % F::kRuns);
}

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

}  // namespace jaxggml::inline JAXGGML_TARGET
