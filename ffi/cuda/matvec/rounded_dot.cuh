// Dot products of block formats with activations rounded to 8 bits, in groups of 32.
#pragma once

#include "cuda/matvec/span.cuh"

namespace jaxggml::cuda {

// A run is decoded once for all kWidth tokens.
template <Blocked F, int kWidth>
class RoundedDot {
  using Span = cuda::Span<F>;
  static constexpr int kGroups = kRunValues / F::kGroup;
  static constexpr int kSumsPerRun = F::kHasMin || F::kZero ? kGroups : 0;
  static_assert(!F::kHasMin || !F::kZero, "one staged sum serves the min or the zero, not both");

  // Per run: the scale, then for each group what its min multiplies, or what its zero subtracts.
  static constexpr int kTermsPerRun = 1 + kSumsPerRun;
  static constexpr int kTermVectors = ceil_div(Span::kRuns * kTermsPerRun, 4);

 public:
  using Format = F;
  static constexpr int kTokens = kWidth;
  static constexpr int kSpanValues = Span::kValues;
  static constexpr int kSpanBytes = Span::kBytes;
  static constexpr int kGridBytes = F::kGridBytes;

  // The activations of one span. An odd count of vectors keeps lanes on different banks.
  struct Staged {
    uint4 codes[2 * Span::kRuns];
    uint4 terms[kTermVectors | 1];
  };

  // Rounds the eight activations at `column`. Four neighbouring threads make up a run.
  JAXGGML_FN static void stage(const float (&x)[8], uint32_t column, bool in_row, Staged* staged) {
    // Compared as integers, a NaN is the largest magnitude, so it reaches the result.
    int peak = kSmallestPeakBits;
#pragma unroll
    for (int i = 0; i < 8; ++i) peak = max(peak, bits_as<int>(x[i]) & 0x7FFFFFFF);
    peak = max(peak, __shfl_xor_sync(~0u, peak, 1));
    peak = max(peak, __shfl_xor_sync(~0u, peak, 2));
    const float scale = bits_as<float>(peak) * (1.0f / 127), inverse = __fdividef(1, scale);

    const auto code = [&](int i) { return bits_as<uint32_t>(fmaf(x[i], inverse, kRoundingBias)); };
    const auto pair = [&](int i) { return permute(code(i), code(i + 1), 0x40); };
    const uint2 codes = {permute(pair(0), pair(2), 0x5410), permute(pair(4), pair(6), 0x5410)};
    int sum = __dp4a(int(codes.x), 0x01010101, __dp4a(int(codes.y), 0x01010101, 0));
    if (kSumsPerRun) sum += __shfl_xor_sync(~0u, sum, 1);
    if (kSumsPerRun == 1) sum += __shfl_xor_sync(~0u, sum, 2);
    if (!in_row) return;

    Staged& span = staged[column / kSpanValues];
    const uint32_t at = column % kSpanValues;
    reinterpret_cast<uint2*>(span.codes)[at / 8] = codes;
    uint32_t* terms = reinterpret_cast<uint32_t*>(span.terms) + at / kRunValues * kTermsPerRun;
    if (at % kRunValues == 0) terms[0] = bits_as<uint32_t>(scale);
    if (kSumsPerRun && at % F::kGroup == 0) {
      terms[1 + at % kRunValues / F::kGroup] =
          F::kHasMin ? bits_as<uint32_t>(scale * sum) : -F::kZero * sum;
    }
  }

  // Each token's staged spans follow the last one's after `token_spans`.
  JAXGGML_FN static void add(LaneSpans spans, const Staged* staged, uint32_t token_spans,
                             const uint32_t* grid, const float*, float (&sums)[kTokens]) {
    float totals[kTokens] = {};
#pragma unroll kSpansAtOnce
    for (uint32_t s = spans.first; s * kSpanValues < spans.columns; s += spans.step) {
      const Span span(spans.row + s * kSpanBytes, grid);
      uint32_t terms[kTokens][4 * kTermVectors];
#pragma unroll
      for (int r = 0; r < Span::kRuns; ++r) {
        const Run run = span.run(r);
#pragma unroll
        for (int token = 0; token < kTokens; ++token) {
          const Staged& own = staged[token * token_spans + s];
#pragma unroll
          for (int i = vectors_for(r); i < vectors_for(r + 1); ++i)
            copy_vector(terms[token] + 4 * i, own.terms[i]);
          uint32_t x[8];
          copy_vector(x, own.codes[2 * r]);
          copy_vector(x + 4, own.codes[2 * r + 1]);
          const float with_run = add_run(totals[token], run, x, terms[token] + r * kTermsPerRun);
          if (Span::in_row(s, r, spans.columns)) totals[token] = with_run;
        }
      }
    }
#pragma unroll
    for (int token = 0; token < kTokens; ++token) sums[token] += totals[token];
  }

 private:
  static constexpr int kSpansAtOnce = Span::kRuns * kTokens < 4 ? 2 : 1;

  // Those that hold the terms of so many runs.
  JAXGGML_FN static int vectors_for(int runs) { return ceil_div(runs * kTermsPerRun, 4); }

  JAXGGML_FN static void copy_vector(uint32_t* to, uint4 vector) {
    memcpy(to, &vector, sizeof vector);
  }

  JAXGGML_FN static float add_run(float total, const Run& run, const uint32_t* x,
                                  const uint32_t* terms) {
    float scaled = 0;
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      int dot = F::kZero ? terms[1 + group] : 0;
#pragma unroll
      for (int i = group * 8 / kGroups; i < (group + 1) * 8 / kGroups; ++i) {
        dot = __dp4a(int(run.codes.words[i]), int(x[i]), dot);
      }
      scaled = group ? fmaf(run.scale[group], dot, scaled) : run.scale[group] * dot;
      if (F::kHasMin) total = fmaf(-run.min[group], bits_as<float>(terms[1 + group]), total);
    }
    return fmaf(bits_as<float>(terms[0]), scaled, total);
  }
};

}  // namespace jaxggml::cuda
