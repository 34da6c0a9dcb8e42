// The kernels that are compiled once per instruction set.
#pragma once

#include <stdint.h>

#include "search/problem.h"

namespace jaxggml {
struct Convolution;
struct DeltaNet;
struct Glu;
struct Rope;
struct SoftMax;
}  // namespace jaxggml

namespace jaxggml::cpu {

// Kernels step through a row in spans: eight runs, or the longest block.
inline constexpr int kSpanValues = 256;

// A span of activations, rounded to 8 bits with a scale for every 32. Zeros pad the last of a row.
struct alignas(64) RoundedSpan {
  int8_t codes[kSpanValues];
  float scales_by_32[8], sums_by_32[8];  // The sums are of the rounded values, for zeros and mins.
  float scales_by_16[16], sums_by_16[16];
};

inline constexpr int kBandRows = 32;

// Up to kBandRows consecutive rows of a matrix.
struct Band {
  const uint8_t* data;
  int64_t row_bytes, columns;
  int rows;
};

// One token's products with the rows of a band.
using BandSums = float[kBandRows];

// Fills `sums[t]`, which start as zeros, for each of the `tokens` vectors `x[t]`.
template <class Activation>
using BandKernel = void (*)(const Band& band, const Activation* const* x, int tokens,
                            BandSums* sums);

using DecodeKernel = void (*)(const uint8_t* row, int64_t columns, float* values);

struct AttentionTile;
struct CacheBlock;

struct FormatKernels {
  DecodeKernel decode = nullptr;
  BandKernel<RoundedSpan> dot_rounded = nullptr;      // Block formats only, for few tokens.
  BandKernel<RoundedSpan> multiply_panels = nullptr;  // Block formats only, for many.
  BandKernel<float> dot_floats = nullptr;             // Float formats only.
};

struct Kernels {
  FormatKernels (*of_format)(int32_t type);
  void (*round)(const float* x, int64_t columns, RoundedSpan* spans);
  BandKernel<float> dot_decoded;  // For rows that `decode` wrote.
  // For many tokens. The band may have a scale for each tile of columns, which all its rows share.
  void (*multiply_float_panels)(const Band& band, DecodeKernel decode, const float* tile_scales,
                                const float* const* x, int tokens, BandSums* sums);
  // Replaces `ups` by the results.
  void (*glu)(const Glu& glu, const BandSums& gates, BandSums& ups);
  // Adds `block` to the tile's softmaxes, and prefetches `next`, which may be empty.
  void (*attend)(const AttentionTile& tile, const CacheBlock& block, const CacheBlock& next);
  // `scratch` holds the row, rounded up to whole registers.
  void (*soft_max)(const SoftMax& problem, uint32_t row, float* scratch);
  // `scratch` holds two heads.
  void (*rope)(const Rope& problem, uint32_t token, float* scratch);
  // recurrent_scratch.h has the sizes of these two's scratch.
  void (*convolve)(const Convolution& problem, uint32_t first_channel, float* scratch);
  void (*delta_net)(const DeltaNet& problem, uint32_t sequence, uint32_t head, float* scratch);
  SearchKernels (*search_of_format)(int32_t type);
};

extern const Kernels kBaselineKernels;
extern const Kernels kAvx2Kernels;
extern const Kernels kAvx512Kernels;
extern const Kernels kNeonKernels;

}  // namespace jaxggml::cpu
