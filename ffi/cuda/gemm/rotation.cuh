// Rounds a chunk to int8, after a rotation that spreads any outlier over all its values.
//
// The rotation is a fixed pattern of signs, and then a Hadamard transform. Weights and activations
// get the same one, so their dot products are kept. Without the signs, a chunk of equal values
// would itself become one outlier.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/gemm/pass.h"
#include "cuda/mma_ptx.cuh"
#include "lanes/lanes.h"

namespace jaxggml::cuda {

struct RoundedChunk {
  uint2 codes;  // This lane's eight.
  float scale;
};

// For a whole warp, in which each lane has eight consecutive values of a chunk.
class Rotation {
 public:
  // The transform takes means in place of sums, so it cannot overflow. That makes a dot product too
  // small by this factor.
  static constexpr float kShrinkage = kChunkColumns;

  JAXGGML_FN Rotation() {
    const uint32_t lane = threadIdx.x % 32, row = lane / 4, column = lane % 4 * 2;
    const auto entry = [&](uint32_t own) { return __popc(row & own) % 2 ? -0x1p-4f : 0x1p-4f; };
    const uint32_t pair = bfloat_pair(entry(column), entry(column + 1));
    hadamard_[0] = hadamard_[1] = hadamard_[2] = pair, hadamard_[3] = pair ^ kSignBits;
    const uint32_t mixed = (lane + 1) * 0x9E37'79B9;
    signs_ = (mixed ^ mixed >> 15) * 0x85EB'CA6B;
  }

  // Takes four pairs of bfloat16. A NaN or an infinity makes the scale one of those too.
  JAXGGML_FN RoundedChunk operator()(uint4 pairs) const {
    // The chunk is a matrix of 16 by 16, whose columns are transformed and then its rows.
    const Eight first =
        transform(flip(pairs.x, 0), flip(pairs.y, 1), flip(pairs.z, 2), flip(pairs.w, 3));
    const Eight x = transform(first.bfloat_word(0), first.bfloat_word(2), first.bfloat_word(1),
                              first.bfloat_word(3));

    float own = fabsf(x[0]);
#pragma unroll
    for (int i = 1; i < 8; ++i) own = fmaxf(own, fabsf(x[i]));
    // Magnitudes sort as their bits do, with NaN last.
    const int peak = __reduce_max_sync(~0u, max(bits_as<int>(own), kSmallestPeakBits));
    const float scale = bits_as<float>(peak) * (1.0f / 127), inverse = __fdividef(1, scale);
    const auto code = [&](int i) { return bits_as<uint32_t>(fmaf(x[i], inverse, kRoundingBias)); };
    const auto pair = [&](int i) { return permute(code(i), code(i + 1), 0x40); };
    return {{permute(pair(0), pair(2), 0x5410), permute(pair(4), pair(6), 0x5410)}, scale};
  }

 private:
  static constexpr uint32_t kSignBits = 0x8000'8000;

  JAXGGML_FN uint32_t flip(uint32_t pair, int i) const { return pair ^ (signs_ << i & kSignBits); }

  // The results lie as the right operand of `mma` does, but transposed.
  JAXGGML_FN Eight transform(uint32_t a, uint32_t b, uint32_t c, uint32_t d) const {
    const uint32_t words[] = {a, b, c, d};
    Eight sums{};
    ptx::mma<Factors::kBfloat>(sums.values, hadamard_, words);
    ptx::mma<Factors::kBfloat>(sums.values + 4, hadamard_, words + 2);
    return sums;
  }

  uint32_t hadamard_[4];
  uint32_t signs_;
};

}  // namespace jaxggml::cuda
