// The interface of a format. Kernels see formats only through the two concepts below.
#pragma once

#include "codebooks.h"
#include "core/numeric.h"
#include "lanes/lanes.h"
#ifndef __CUDACC__
#include "formats/span.h"
#endif

namespace jaxggml::inline JAXGGML_TARGET {

inline constexpr int kRunValues = 32;

// A run, which is 32 consecutive values: value = scale[group] · (code − kZero) − min[group].
// A format whose groups have 32 values fills only the first scale and min.
template <class Codes>
struct RunOf {
  Codes codes;
  float scale[2];
  float min[2];
};

using Run = RunOf<Lanes>;

// A block format derives from this, overrides the constants that differ, and defines
//
//   static Run decode(auto block, int run);
//
// over the operations in lanes/lanes.h. Hot loops unroll `run`, so its arithmetic costs nothing.
// For CPUs it may add either of these, which give the same numbers for eight runs in fewer steps:
//
//   static SpanScales span_scales(Block span);
//   static auto span_codes(Block span);  // A function from a run's index to its codes.
template <int Id, int Values, int Bytes>
struct BlockFormat {
  static constexpr int kId = Id;  // As in ggml.
  static constexpr int kValues = Values;
  static constexpr int kBytes = Bytes;
  static constexpr int kRuns = Values / kRunValues;

  static constexpr int kGroup = 32;  // Values per scale: 16 or 32.
  static constexpr int kZero = 0;
  static constexpr bool kHasMin = false;
  static constexpr bool kSigned = false;  // Whether a code can be negative. None exceeds 127.
  static constexpr bool kSmallScales =
      true;  // Whether all are below 2^23, as any half times 128 is.
  // Whether it also has `decode_signs`, which keeps the codes as signs and magnitudes. The tensor
  // cores take floats, so for them that saves going through int8.
  static constexpr bool kHasSigns = false;

  // Whether decoding takes so many instructions for each byte that a kernel has none to spare. That
  // goes without saying below four bits.
  static constexpr bool kSlowToDecode = false;

  // The codebook that `block.grid4` and `block.grid8` read. A kernel may hold a faster copy.
  static constexpr int kGridBytes = 0;
  static constexpr int kGridEntryBytes = 8;
  JAXGGML_FN static const uint32_t* grid() { return nullptr; }
};

// A format of single floats derives from this, and defines
//
//   static float value(uint32_t word, int i);  // The i-th of the values packed in `word`.
//
// Where a CPU has a faster way, it may add `static Floats values(const uint8_t* bytes)`.
template <int Id, class Bits>
struct FloatFormat {
  using Storage = Bits;
  static constexpr int kId = Id;
  static constexpr int kValues = 1;
  static constexpr int kBytes = sizeof(Bits);
};

template <class F>
concept Blocked = F::kValues > 1;

// A format that can be written also defines one of
//
//   static void encode(const Fragment& x, uint8_t* block);  // It may take a `Fit`; see fragment.h.
//   static Storage encode(float x);
template <class F>
concept Encodable = requires { &F::encode; };

JAXGGML_FN uint32_t bit_field(uint32_t word, int from, int width) {
  return word >> from & ((1u << width) - 1);
}

}  // namespace jaxggml::inline JAXGGML_TARGET
