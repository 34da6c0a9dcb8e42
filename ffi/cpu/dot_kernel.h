// Products with few tokens: each row is decoded in registers as it streams by. Part of kernels.cc.
#pragma once

#include "cpu/dots/dots.h"
#include "cpu/spans.h"

namespace jaxggml::cpu::inline JAXGGML_TARGET {

// The most tokens that one pass over a row serves.
inline constexpr int kTokenTile = 4;

// Asks for the line that a row reaches a page later. It goes to the L2 cache, which can have more
// requests on their way than the L1 cache.
JAXGGML_FN void stream_ahead(const uint8_t* bytes) { __builtin_prefetch(bytes + 4096, 0, 2); }

// The products of one row with kTokens tokens.
template <Blocked F, int kTokens>
class RowDots {
 public:
  JAXGGML_FN void add_span(const uint8_t* blocks, const auto& codes_of, const RoundedSpan* const* x,
                           int64_t span) {
    JAXGGML_UNROLL
    for (int i = 0; i < kSpanBytes<F>; i += 64) stream_ahead(blocks + i);
    add(scales_of_span<F>(blocks), codes_of, kSpanRuns, x, span);
  }

  // For the last `runs` of a row, which are less than a span.
  JAXGGML_FN void add_rest(const uint8_t* blocks, int runs, const RoundedSpan* const* x,
                           int64_t span) {
    for (int i = 0; i < runs / F::kRuns * F::kBytes; i += 64) stream_ahead(blocks + i);
    add(scales_of_runs<F>(blocks, runs), codes_of_span<F>(blocks), runs, x, span);
  }

  JAXGGML_FN float total(int token) const {
    const float factor = F::kHasMin ? 1 : kZero;
    return lane_total(products_[token][0] + products_[token][1], -factor * offsets_[token]);
  }

 private:
  static constexpr int kZero = F::kZero + F::kSigned * kSignedBias;
  static constexpr int kParts = kRunValues / F::kGroup;  // Eights of groups in a span.
  static_assert(!F::kHasMin || !kZero);

  JAXGGML_FN void add(const SpanScales& span_scales, const auto& codes_of, int runs,
                      const RoundedSpan* const* x, int64_t span) {
    EightFloats scales[kTokens][kParts];
    JAXGGML_UNROLL
    for (int t = 0; t < kTokens; ++t) {
      JAXGGML_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const EightFloats scale = span_scales.scale[part];
        scales[t][part] = scale * load<EightFloats>(scales_of<F::kGroup>(x[t][span]) + 8 * part);
        if (!F::kHasMin && !kZero) continue;
        const EightFloats sums = load<EightFloats>(sums_of<F::kGroup>(x[t][span]) + 8 * part);
        offsets_[t] += (F::kHasMin ? span_scales.min[part] : scale) * sums;
      }
    }
    JAXGGML_UNROLL_RUNS
    for (int first = 0; first < kSpanRuns; first += kRunsAtOnce) {
      if (first >= runs) break;
      Lanes codes[kRunsAtOnce] = {};
      JAXGGML_UNROLL
      for (int i = 0; i < kRunsAtOnce; ++i) {
        if (first + i < runs) codes[i] = codes_of(first + i);
      }
      const int group = first * kParts;
      JAXGGML_UNROLL
      for (int t = 0; t < kTokens; ++t) {
        const Dots dots = partial_dots<F::kSigned>(codes, x[t][span].codes + first * kRunValues);
        products_[t][first / kRunsAtOnce % 2] +=
            spread<kRunsAtOnce * kParts>(scales[t][group / 8], group % 8) *
            __builtin_convertvector(dots, Sums);
      }
    }
  }

  Sums products_[kTokens][2] = {};  // Two, so that a run does not wait for the one before.
  EightFloats offsets_[kTokens] = {};
};

template <Blocked F, int kTokens>
JAXGGML_FN void dot_rounded_tile(const uint8_t* row, int64_t columns, const RoundedSpan* const* x,
                                 float* sums) {
  RowDots<F, kTokens> dots;
  const int64_t spans = columns / kSpanValues;
  const auto codes_at = [](const uint8_t* blocks) { return codes_of_span<F>(blocks); };
  int64_t span = 0;
  if constexpr (kTokens == 1 && requires { decltype(codes_at(row))::kStoresIndices; }) {
    // A span's lookups wait long for its indices, so those are made while the one before is added.
    static_assert(F::kValues == kSpanValues);
    for (auto even = codes_at(row); span + 2 < spans; span += 2, row += 2 * F::kBytes) {
      const auto odd = codes_at(row + F::kBytes);
      dots.add_span(row, even, x, span);
      even = codes_at(row + 2 * F::kBytes);
      dots.add_span(row + F::kBytes, odd, x, span + 1);
    }
  }
  for (; span < spans; ++span, row += kSpanBytes<F>) dots.add_span(row, codes_at(row), x, span);
  if constexpr (F::kValues < kSpanValues) {
    if (const int runs = columns % kSpanValues / kRunValues) dots.add_rest(row, runs, x, spans);
  }
  JAXGGML_UNROLL
  for (int t = 0; t < kTokens; ++t) sums[t] = dots.total(t);
}

// A token's sum takes the same steps in a full tile as alone, so its bits are the same.
template <auto kFullTile, auto kSingle, class Activation>
JAXGGML_FN void dot_rows(const Band& band, const Activation* const* x, int tokens, BandSums* sums) {
  const int in_tiles = tokens / kTokenTile * kTokenTile;
  for (int row = 0; row < band.rows; ++row) {
    const uint8_t* data = band.data + row * band.row_bytes;
    for (int first = 0; first < in_tiles; first += kTokenTile) {
      float tile[kTokenTile];
      kFullTile(data, band.columns, x + first, tile);
      for (int t = 0; t < kTokenTile; ++t) sums[first + t][row] = tile[t];
    }
    for (int t = in_tiles; t < tokens; ++t) kSingle(data, band.columns, x + t, &sums[t][row]);
  }
}

template <Blocked F>
__attribute__((flatten)) void dot_rounded(const Band& band, const RoundedSpan* const* x, int tokens,
                                          BandSums* sums) {
  dot_rows<dot_rounded_tile<F, kTokenTile>, dot_rounded_tile<F, 1>>(band, x, tokens, sums);
}

}  // namespace jaxggml::cpu::inline JAXGGML_TARGET
