// Dot products of block formats with activations rounded to 8 bits, in groups of 32.
#pragma once

#include "cuda/matvec/dot.cuh"

namespace jaxggml::cuda {

// A run is decoded once for all kTokens.
template <Blocked F, int kTokens>
class RoundedDot {
  static constexpr int kGroups = kRunValues / F::kGroup;
  // Four tokens leave the registers no room for a whole span.
  static constexpr int kLeastParts = kTokens > 2 ? 2 : 1;
  static_assert(!F::kHasMin || !F::kZero);

 public:
  using Format = F;

  JAXGGML_FN static void multiply(const LaneSpan& span, StagedTokens staged, auto release,
                                  float* sums) {
    Terms terms[kTokens];
    for_each_run<F, kLeastParts>(span, release, [&](int r, const Run& run) JAXGGML_INLINE {
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        const auto& x =
            reinterpret_cast<const RoundedSpan*>(staged.first + token * staged.pitch)[span.index];
        if (r % 4 == 0) terms[token] = terms_of(x, r);
        uint32_t codes[8];
        read_shared<16, 8>(reinterpret_cast<const uint8_t*>(x.codes[r]), codes);
        sums[token] =
            fmaf(terms[token].scales[r % 4], dot(run, codes, terms[token], r % 4), sums[token]);
      }
    });
  }

 private:
  // Of four runs, so that they load as vectors. Those that a format does not use are not read.
  struct Terms {
    Values<float, 4> scales, sums[kGroups];
  };

  JAXGGML_FN static Terms terms_of(const RoundedSpan& x, int first) {
    const auto four = [&](const float* from) {
      return *reinterpret_cast<const Values<float, 4>*>(from + first);
    };
    if constexpr (kGroups == 1) {
      return {four(x.scales), {four(x.sums)}};
    } else {
      return {four(x.scales), {four(x.half_sums[0]), four(x.half_sums[1])}};
    }
  }

  // In units of the activations' scale.
  JAXGGML_FN static float dot(const Run& run, const uint32_t* codes, const Terms& terms, int i) {
    float total = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      int products = 0;
#pragma unroll
      for (int j = group * 8 / kGroups; j < (group + 1) * 8 / kGroups; ++j)
        products = __dp4a(int(run.codes.words[j]), int(codes[j]), products);
      // Every number here is an integer that a float holds exactly.
      const float sum = terms.sums[group][i],
                  own = F::kZero ? fmaf(-F::kZero, sum, products) : products;
      total = group ? fmaf(run.scale[group], own, total) : __fmul_rn(run.scale[group], own);
      if (F::kHasMin) total = fmaf(-run.min[group], sum, total);
    }
    return total;
  }
};

}  // namespace jaxggml::cuda
