// The float32 version of panel_kernel.h, for float formats and the highest precision. Part of
// kernels.cc.
#pragma once

#include "core/problems.h"
#include "cpu/panel_kernel.h"

namespace jaxggml::cpu::inline JAXGGML_TARGET {

// A span of each row, with a row to each lane.
struct alignas(64) FloatPanel {
  int32_t values[kSpanValues][kPanelRows];
};

inline void unpack_floats(const Band& band, Patch patch, DecodeKernel decode,
                          const float* tile_scales, FloatPanel& panel) {
  const int64_t span_bytes = band.row_bytes * kSpanValues / band.columns;
  const int64_t offset = patch.column / kSpanValues * span_bytes;
  alignas(64) float decoded[8][kSpanValues];
  if (patch.columns % 8) memset(decoded, 0, sizeof decoded);
  for (int first = 0; first < kPanelRows; first += 8) {
    for (int i = 0; i < 8; ++i) {
      const uint8_t* bytes = patch.row_in(band, first + i) + offset;
      prefetch(bytes + patch.distance_to_next(band, offset, span_bytes), span_bytes);
      decode(bytes, patch.columns, decoded[i]);
    }
    for (int column = 0; column < patch.columns; column += 8) {
      const float scale = tile_scales ? tile_scales[(patch.column + column) >> kScaleTileLog2] : 1;
      Lanes rows[8];
      JAXGGML_UNROLL
      for (int i = 0; i < 8; ++i) {
        rows[i] = bits_as<Lanes>(scale * load<EightFloats>(decoded[i] + column));
      }
      transpose_words(rows, &panel.values[column][first], kPanelRows);
    }
  }
}

// Each panel's sums start from zero, which keeps the rounding errors of a long row small.
template <int kTokens>
__attribute__((noinline, flatten)) void multiply_float_tile(const FloatPanel& panel, Patch patch,
                                                            const float* const* x, BandSums* sums) {
  Sums totals[kTokens][kTileRegisters] = {};
  for (int64_t column = 0; column < patch.columns; ++column) {
    for_each_in_tile<kTokens>([&](int t, int r) {
      totals[t][r] +=
          load<Sums>(&panel.values[column][r * kDotLanes]) * (x[t] + patch.column)[column];
    });
  }
  for_each_in_tile<kTokens>([&](int t, int r) {
    float* own = &sums[t][patch.row + r * kDotLanes];
    const Sums total = load<Sums>(own) + totals[t][r];
    memcpy(own, &total, sizeof total);
  });
}

inline void multiply_float_panels(const Band& band, DecodeKernel decode, const float* tile_scales,
                                  const float* const* x, int tokens, BandSums* sums) {
  FloatPanel panel;
  for_each_patch<kSpanValues>(band, [&](Patch patch) {
    unpack_floats(band, patch, decode, tile_scales, panel);
    for_each_band<kTileTokens>(0, tokens, [&]<int kTokens>(int first) {
      multiply_float_tile<kTokens>(panel, patch, x + first, sums + first);
    });
  });
}

}  // namespace jaxggml::cpu::inline JAXGGML_TARGET
