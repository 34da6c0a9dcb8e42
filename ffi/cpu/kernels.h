// The kernels that are compiled once per instruction set.
#pragma once

#include <stdint.h>

#include "search/problem.h"

namespace jaxggml {
struct SoftMax;
}

namespace jaxggml::cpu {

// The most tokens that one pass over a row serves.
inline constexpr int kTokenTile = 4;

// 32 activations rounded to 8 bits.
struct RoundedRun {
  int8_t codes[32];
  float sums[8];  // Of the rounded values, one per lane of a register, for zeros and mins.
  float scale;
};

// Writes the dot products of `row` with the `tokens` (1 to kTokenTile) vectors of `x`.
template <class Activation>
using DotKernel = void (*)(const uint8_t* row, int64_t columns, const Activation* const* x,
                           int tokens, float* sums);

using DecodeKernel = void (*)(const uint8_t* row, int64_t columns, float* values);

struct AttentionTile;
struct CacheBlock;

struct FormatKernels {
  DecodeKernel decode = nullptr;
  DotKernel<RoundedRun> dot_rounded = nullptr;  // Block formats only.
  DotKernel<float> dot_floats = nullptr;        // Float formats only.
};

struct Kernels {
  FormatKernels (*of_format)(int32_t type);
  void (*round)(const float* x, int64_t columns, RoundedRun* runs);
  DotKernel<float> dot_decoded;  // For a row that `decode` wrote.
  // Adds `block` to the tile's softmaxes, and prefetches `next`, which may be empty.
  void (*attend)(const AttentionTile& tile, const CacheBlock& block, const CacheBlock& next);
  // `scratch` holds the row, rounded up to whole registers.
  void (*soft_max)(const SoftMax& problem, uint32_t row, float* scratch);
  SearchKernels (*search_of_format)(int32_t type);
};

extern const Kernels kBaselineKernels;
extern const Kernels kAvx2Kernels;

}  // namespace jaxggml::cpu
