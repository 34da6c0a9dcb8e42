// Dot products with float32 activations: for float formats, and for blocks at the highest
// precision.
#pragma once

#include "core/problems.h"
#include "cuda/matvec/span.cuh"

namespace jaxggml::cuda {

template <int kValues>
struct FloatStaging {
  static constexpr int kTokens = 1;
  static constexpr int kSpanValues = kValues;

  // The activations of one span. An odd count of vectors keeps lanes on different banks.
  struct Staged {
    float4 vectors[kValues / 4 | 1];

    JAXGGML_FN float operator[](int i) const { return reinterpret_cast<const float*>(vectors)[i]; }
  };

  JAXGGML_FN static void stage(const float (&x)[8], uint32_t column, bool in_row, Staged* staged) {
#pragma unroll
    for (uint32_t i = 0; i < 8 && in_row; i += 4) {
      staged[(column + i) / kValues].vectors[(column + i) % kValues / 4] = {x[i], x[i + 1],
                                                                            x[i + 2], x[i + 3]};
    }
  }

  // The sum of weight(i) · x[i] over kCount values.
  template <int kCount>
  JAXGGML_FN static float dot(auto weight, const float4* x) {
    float even = 0, odd = 0;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 four = x[i / 4];
      even = fmaf(weight(i + 2), four.z, fmaf(weight(i), four.x, even));
      odd = fmaf(weight(i + 3), four.w, fmaf(weight(i + 1), four.y, odd));
    }
    return even + odd;
  }
};

template <Blocked F>
struct ExactDot : FloatStaging<Span<F>::kValues> {
  using Base = FloatStaging<Span<F>::kValues>;
  using Format = F;
  static constexpr int kSpanBytes = Span<F>::kBytes;
  static constexpr int kGridBytes = F::kGridBytes;

  JAXGGML_FN static void add(LaneSpans spans, const typename Base::Staged* staged, uint32_t,
                             const uint32_t* grid, const float*, float (&sums)[1]) {
    float total = 0;
#pragma unroll 1
    for (uint32_t s = spans.first; s * Base::kSpanValues < spans.columns; s += spans.step) {
      const Span<F> span(spans.row + s * kSpanBytes, grid);
#pragma unroll
      for (int r = 0; r < Span<F>::kRuns; ++r) {
        const Run run = span.run(r);
        const float sum = Base::template dot<kRunValues>([&](int i) { return value_of<F>(run, i); },
                                                         staged[s].vectors + r * kRunValues / 4);
        if (Span<F>::in_row(s, r, spans.columns)) total += sum;
      }
    }
    sums[0] += total;
  }
};

template <class F>
struct FloatFormatDot : FloatStaging<16 / F::kBytes> {
  using Base = FloatStaging<16 / F::kBytes>;
  using Base::kSpanValues;
  using Format = F;
  static constexpr int kSpanBytes = 16;
  static constexpr int kGridBytes = 0;

  // `tiles`, if given, has a factor for every 128 columns.
  JAXGGML_FN static void add(LaneSpans spans, const typename Base::Staged* staged, uint32_t,
                             const uint32_t*, const float* tiles, float (&sums)[1]) {
    const auto factor = [&](int column) {
      return F::kBytes == 1 && tiles ? tiles[column >> kScaleTileLog2] : 1;
    };
    float& total = sums[0];  // So the order of the sum is the same however the row is cut.
    if (ptx::shared_address(spans.row) % 16 == 0 && spans.columns % kSpanValues == 0) {
#pragma unroll 4
      for (uint32_t s = spans.first; s * kSpanValues < spans.columns; s += spans.step) {
        const uint4 vector = reinterpret_cast<const uint4*>(spans.row)[s];
        const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
        constexpr int kPerWord = 4 / F::kBytes;
        const auto weight = [&](int i) { return F::value(words[i / kPerWord], i % kPerWord); };
        total +=
            factor(s * kSpanValues) * Base::template dot<kSpanValues>(weight, staged[s].vectors);
      }
    } else {
      const auto* values = reinterpret_cast<const typename F::Storage*>(spans.row);
#pragma unroll 4
      for (uint32_t i = spans.first; i < spans.columns; i += spans.step) {
        total += factor(i) * F::value(values[i], 0) * staged[i / kSpanValues][i % kSpanValues];
      }
    }
  }
};

}  // namespace jaxggml::cuda
