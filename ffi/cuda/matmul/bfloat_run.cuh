// Decodes a run to bfloat16, which has float32's range.
#pragma once

#include "cuda/floats.cuh"
#include "formats/format.h"

namespace jaxggml::cuda {

template <Blocked F>
class BfloatRun {
 public:
  static constexpr float kUnit = 0x1p29f;  // What the values count in.

  BfloatRun() = default;

  JAXGGML_FN BfloatRun(auto block, int run) {
    if constexpr (F::kHasSigns) {
      run_ = F::decode_signs(block, run);
    } else {
      run_ = F::decode(block, run);
    }
  }

  // Gives the first or second 16 values. Any byte, read as a bfloat16, is itself times 2^-133. So
  // one multiply-add decodes two values, too small by kUnit, which leaves room for the scale to
  // make up the other 2^104. Unless it is clamped, a larger scale makes them infinite or NaN.
  JAXGGML_FN void fill(int half, uint32_t* words, bool clamp = false) const {
    const int group = group_of(half);
    const float scale = clamp ? fminf(run_.scale[group], kMostScale) : run_.scale[group];
    const float offset = F::kHasMin ? run_.min[group] * (-1 / kUnit) : scale * (-kZero / kUnit);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      words[i] = PairScaler(scale * 0x1p104f, offset)(pair_of(run_.codes, 8 * half + i));
    }
  }

  // The part of a large scale that the clamp leaves out; at most 1 if there is none.
  JAXGGML_FN float excess(int half) const { return run_.scale[group_of(half)] * (1 / kMostScale); }

 private:
  static constexpr float kMostScale = 0x1p23f;
  static_assert(!F::kHasMin || (F::kSmallScales && !F::kSigned && !F::kZero));
  static constexpr int kLift = F::kSigned && !F::kHasSigns ? 128 : 0;
  static constexpr int kZero = F::kZero + kLift;

  JAXGGML_FN static int group_of(int half) { return 16 * half / F::kGroup; }

  JAXGGML_FN static uint32_t pair_of(const SignedNibbles& codes, int i) { return codes.pair(i); }

  // Codes 2i and 2i + 1, each plus kLift, in 16 bits. Signed formats are bound by the unit that
  // permutes bytes, so they take two dot products instead, which lift the codes as well.
  JAXGGML_FN static uint32_t pair_of(const Lanes& codes, int i) {
    const uint32_t word = codes.words[i / 2];
    const bool upper = i % 2;
    if constexpr (!F::kSigned) return permute(word, 0, upper ? 0x4342 : 0x4140);
    const auto dot = [&](uint32_t factors, uint32_t addend) {
      uint32_t sum;
      if (upper) {
        asm("dp2a.hi.u32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(factors), "r"(word), "r"(addend));
      } else {
        asm("dp2a.lo.u32.s32 %0, %1, %2, %3;" : "=r"(sum) : "r"(factors), "r"(word), "r"(addend));
      }
      return sum;
    };
    return dot(0x8000'0001, dot(0x8000'0000, kLift * 0x0001'0001));
  }

  RunOf<std::conditional_t<F::kHasSigns, SignedNibbles, Lanes>> run_;
};

}  // namespace jaxggml::cuda
