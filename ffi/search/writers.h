// For each format, picks a search and packs its results into a block. ffi/formats/types/ describes
// the layouts.
#pragma once

#include "search/direct.h"
#include "search/grids.h"
#include "search/lines.h"

// Not from the build's list, which may be a subset.
#include "formats/types/iq1_m.h"
#include "formats/types/iq2_s.h"
#include "formats/types/iq2_xs.h"
#include "formats/types/iq2_xxs.h"
#include "formats/types/iq3_s.h"
#include "formats/types/iq3_xxs.h"
#include "formats/types/iq4_xs.h"
#include "formats/types/nvfp4.h"
#include "formats/types/q1_0.h"
#include "formats/types/q2_0.h"
#include "formats/types/q2_k.h"
#include "formats/types/q3_k.h"
#include "formats/types/q4_0.h"
#include "formats/types/q4_1.h"
#include "formats/types/q5_0.h"
#include "formats/types/q5_1.h"
#include "formats/types/q5_k.h"
#include "formats/types/q6_k.h"
#include "formats/types/q8_0.h"
#include "formats/types/tq1_0.h"
#include "formats/types/tq2_0.h"

namespace jaxggml::inline JAXGGML_TARGET::search {

inline constexpr Range kOverhangs = {-0.5, 0.7, 5};

// Formats with an `encode` of their own: `write` searches, and `write_directly` gives ggml's bytes.

JAXGGML_FN void pack(Q4_0, const auto& fit, Bytes<18>& out) {
  out.put_half(0, fit.d);
  out.put_planes<4, 16>(2, fit.codes);
}

JAXGGML_FN void pack(Q5_0, const auto& fit, Bytes<22>& out) {
  out.put_half(0, fit.d);
  out.put_planes<1>(2, fit.codes, 4);
  out.put_planes<4, 16>(6, fit.codes);
}

JAXGGML_FN void pack(Q4_1, const auto& fit, Bytes<20>& out) {
  out.put_half(0, fit.d);
  out.put_half(2, -fit.min);
  out.put_planes<4, 16>(4, fit.codes);
}

JAXGGML_FN void pack(Q5_1, const auto& fit, Bytes<24>& out) {
  out.put_half(0, fit.d);
  out.put_half(2, -fit.min);
  out.put_planes<1>(4, fit.codes, 4);
  out.put_planes<4, 16>(8, fit.codes);
}

inline void write(Q4_0 f, Group<32> x, Bytes<18>& out) {
  pack(f, OneScale<Integers<-8, 7>, 32>(x, {{-6.5, -9.5, 13}, {6, 8, 7}, 1}), out);
}

inline void write(Q5_0 f, Group<32> x, Bytes<22>& out) {
  pack(f, OneScale<Integers<-16, 15>, 32>(x, {{-13.5, -17.5, 17}, {14, 15.5, 5}, 1}), out);
}

inline void write(Q4_1 f, Group<32> x, Bytes<20>& out) {
  pack(f, OneLine<15, 32>(x, kOverhangs), out);
}
inline void write(Q5_1 f, Group<32> x, Bytes<24>& out) {
  pack(f, OneLine<31, 32>(x, kOverhangs), out);
}

inline void write_directly(Q4_0 f, Group<32> x, Bytes<18>& out) { pack(f, Centered<8>(x), out); }
inline void write_directly(Q5_0 f, Group<32> x, Bytes<22>& out) { pack(f, Centered<16>(x), out); }
inline void write_directly(Q4_1 f, Group<32> x, Bytes<20>& out) { pack(f, FromLowest<15>(x), out); }
inline void write_directly(Q5_1 f, Group<32> x, Bytes<24>& out) { pack(f, FromLowest<31>(x), out); }

inline void write_directly(Q8_0, Group<32> x, Bytes<34>& out) {
  const SignedBytes fit(x);
  out.put_half(0, fit.d);
  out.put_planes<8>(2, fit.codes);
}

inline void write_directly(MXFP4, Group<32> x, Bytes<17>& out) {
  const PowerOfTwo fit(x);
  out.put(0, 0, 8, fit.exponent);
  out.put_planes<4, 16>(1, fit.codes);
}

// One scale.

inline void write(Q1_0, Group<128> x, Bytes<18>& out) {
  Ints codes[128];
  out.put_half(0, kHalf.nearest(Signs::round(x, all(1), codes).best_scale()));
  out.put_planes<1>(2, codes);
}

// The first try is exact for weights that were trained to be ternary.
inline constexpr Effort kTernary = {{1, 3, 3}, {}, 1};

inline void write(Q2_0, Group<64> x, Bytes<18>& out) {
  const OneScale<Integers<-1, 2>, 64> fit(x, {{1, 3, 3}, {-2, -2, 1}, 1});
  out.put_half(0, fit.d);
  out.put_planes<2>(2, fit.codes);
}

inline void write(TQ2_0, Group<256> x, Bytes<66>& out) {
  const OneScale<Integers<-1, 1>, 256> fit(x, kTernary);
  out.put_planes<2, 32>(0, fit.codes);
  out.put_half(64, fit.d);
}

inline void write(TQ1_0, Group<256> x, Bytes<54>& out) {
  const OneScale<Integers<-1, 1>, 256> fit(x, kTernary);
  const auto put_part = [&](int at, int bytes, int digits) {
    for (int byte = 0; byte < bytes; ++byte) {
      Ints number = {};
      for (int i = 0; i < 5; ++i) {
        number = 3 * number + (i < digits ? fit.codes[5 * at + i * bytes + byte] : Ints{});
      }
      out.put(at + byte, 0, 8, (256 * number + 242) / 243);  // As a fraction, rounded up.
    }
  };
  put_part(0, 32, 5), put_part(32, 16, 5), put_part(48, 4, 4);
  out.put_half(52, fit.d);
}

inline constexpr Effort kIq4 = {{-97, -151, 10}, {92, 134, 7}, 1};

inline void write(IQ4_NL, Group<32> x, Bytes<18>& out) {
  const OneScale<Iq4Levels, 32> fit(x, kIq4);
  out.put_half(0, fit.d);
  out.put_planes<4, 16>(2, fit.codes);
}

// Tries the E4M3 scales that take the peak to between 7.5 and 3.5.
inline void write(NVFP4, Group<64> x, Bytes<36>& out) {
  constexpr Range kReach = {7.5, 3.5, 17};
  Ints codes[64];
  for (int i = 0; i < 4; ++i) {
    const Group<16> group = x.part<16>(i);
    const Floats peak = magnitude(group.peak());
    Best<1> best;
    for (int j = 0; j < kReach.count; ++j) {
      const Floats scale = clamp(kE4M3.nearest(peak / kReach[j]), kE4M3.smallest(), kE4M3.largest);
      best.offer(round_at<E2M1Levels>(group, scale).error(scale), {scale});
    }
    round_at<E2M1Levels>(group, best.values[0], codes + 16 * i);
    out.put(i, 0, 8, kE4M3.code(best.values[0]));
  }
  out.put_planes<4, 8>(4, codes);
}

// Two levels of scales.

inline void write(Q3_K, Group<256> x, Bytes<110>& out) {
  const TwoScales<Integers<-4, 3>, Integers<-32, 31>, 16> fit(x, {{-3, -5, 7}, {2.7, 3.7, 3}, 1},
                                                              {-28, -32, 5}, {});
  out.put_planes<1, 32>(0, fit.codes, 2);
  out.put_planes<2, 32>(32, fit.codes);
  out.put_planes<4, 8>(96, fit.scales);
  out.put_planes<2, 4>(104, fit.scales, 4);
  out.put_half(108, fit.d);
}

inline void write(Q6_K, Group<256> x, Bytes<210>& out) {
  const TwoScales<Integers<-32, 31>, Integers<-128, 127>, 16> fit(x, {{-25, -32.5, 26}},
                                                                  {-120, -128, 9}, {-0.5, 0.5, 2});
  out.put_planes<4, 64>(0, fit.codes);
  out.put_planes<2, 32>(128, fit.codes, 4);
  for (int i = 0; i < 16; ++i) out.put(192 + i, 0, 8, fit.scales[i] - 128);
  out.put_half(208, fit.d);
}

inline void write(IQ4_XS, Group<256> x, Bytes<136>& out) {
  const TwoScales<Iq4Levels, Integers<-32, 31>, 32> fit(x, kIq4, {-26, -32, 13}, {-0.5, 0.5, 2});
  out.put_half(0, fit.d);
  out.put_planes<2>(2, fit.scales, 4);
  out.put_planes<4>(4, fit.scales);
  out.put_planes<4, 16>(8, fit.codes);
}

// Scales and mins.

inline void write(Q2_K, Group<256> x, Bytes<84>& out) {
  const TwoLines<3, 15, 16> fit(x, {-0.2, 0.8, 4});
  for (int i = 0; i < 16; ++i) out.put(i, 0, 8, fit.scales[i] | fit.mins[i] << 4);
  out.put_planes<2, 32>(16, fit.codes);
  out.put_half(80, fit.d);
  out.put_half(82, fit.dmin);
}

JAXGGML_FN void put_six_bit_header(const auto& fit, auto& out) {
  out.put_half(0, fit.d);
  out.put_half(2, fit.dmin);
  for (int i = 0; i < 4; ++i) {
    out.put(4 + i, 0, 8, fit.scales[i] | fit.scales[4 + i] >> 4 << 6);
    out.put(8 + i, 0, 8, fit.mins[i] | fit.mins[4 + i] >> 4 << 6);
    out.put(12 + i, 0, 8, (fit.scales[4 + i] & 15) | fit.mins[4 + i] << 4);
  }
}

inline void write(Q4_K, Group<256> x, Bytes<144>& out) {
  const TwoLines<15, 63, 32> fit(x, kOverhangs);
  put_six_bit_header(fit, out);
  out.put_planes<4, 32>(16, fit.codes);
}

inline void write(Q5_K, Group<256> x, Bytes<176>& out) {
  const TwoLines<31, 63, 32> fit(x, kOverhangs);
  put_six_bit_header(fit, out);
  out.put_planes<1, 32>(16, fit.codes, 4);
  out.put_planes<4, 32>(48, fit.codes);
}

// Codebooks.

// Each finds, for a group, the odd multipliers below and above its exact one.
inline constexpr Range kOddNudges = {-1, 1, 2};

template <class Grid, int kGroup>
JAXGGML_FN auto fit_grid(Group<256> x, Range reach) {
  return TwoScales<Grid, OddNumbers<31>, kGroup>(x, {reach}, {27, 33, 13}, kOddNudges);
}

// For a run of 32 values: 4 × 7 signs and a 4-bit scale.
JAXGGML_FN void put_signs_and_scale(const auto& fit, int run, int at, auto& out) {
  constexpr int kPerEight = sizeof(fit.codes) / sizeof(Ints) / 32;
  for (int i = 0; i < 4; ++i)
    out.put(at, 7 * i, 7, fit.codes[(4 * run + i) * kPerEight] >> kSignsBit);
  out.put(at, 28, 4, fit.scales[run]);
}

inline void write(IQ2_XXS, Group<256> x, Bytes<66>& out) {
  const auto fit = fit_grid<SignedGrid<Codebook<kIq2XxsGrid, 8, 3>, 8, true>, 32>(x, {2.2, 3.2, 4});
  out.put_half(0, fit.d);
  for (int i = 0; i < 32; ++i) out.put(2 + i / 4 * 8 + i % 4, 0, 8, fit.codes[i]);
  for (int run = 0; run < 8; ++run) put_signs_and_scale(fit, run, 6 + 8 * run, out);
}

inline void write(IQ2_XS, Group<256> x, Bytes<74>& out) {
  const auto fit = fit_grid<SignedGrid<Codebook<kIq2XsGrid, 8, 3>, 8, true>, 16>(x, {2.2, 3.4, 5});
  out.put_half(0, fit.d);
  for (int i = 0; i < 32; ++i) {
    out.put(2 + 2 * i, 0, 9, fit.codes[i]);
    out.put(2 + 2 * i, 9, 7, fit.codes[i] >> kSignsBit);
  }
  out.put_planes<4>(66, fit.scales);
}

inline void write(IQ2_S, Group<256> x, Bytes<82>& out) {
  const auto fit = fit_grid<SignedGrid<Codebook<kIq2SGrid, 8, 3>, 8, false>, 16>(x, {2.2, 3.4, 4});
  out.put_half(0, fit.d);
  out.put_planes<8>(2, fit.codes);
  out.put_planes<8>(34, fit.codes, kSignsBit);
  out.put_planes<2>(66, fit.codes, 8);
  out.put_planes<4>(74, fit.scales);
}

inline void write(IQ3_XXS, Group<256> x, Bytes<98>& out) {
  const auto fit = fit_grid<SignedGrid<Codebook<kIq3XxsGrid, 4, 8>, 4, true>, 32>(x, {4.5, 8, 7});
  out.put_half(0, fit.d);
  out.put_planes<8>(2, fit.codes);
  for (int run = 0; run < 8; ++run) put_signs_and_scale(fit, run, 66 + 4 * run, out);
}

inline void write(IQ3_S, Group<256> x, Bytes<110>& out) {
  const auto fit = fit_grid<SignedGrid<Codebook<kIq3SGrid, 4, 8>, 1, false>, 32>(x, {4.5, 8, 7});
  out.put_half(0, fit.d);
  out.put_planes<8>(2, fit.codes);
  out.put_planes<1>(66, fit.codes, 8);
  out.put_planes<4>(74, fit.codes, kSignsBit);
  out.put_planes<4>(106, fit.scales);
}

template <int kSpan, int kGroup>
JAXGGML_FN auto fit_iq1(Group<256> x, Range reach) {
  using Grid = ShiftedGrid<Codebook<kIq1Grid, 8, 3>, kSpan>;
  return TwoScales<Grid, OddNumbers<15>, kGroup>(x, {reach}, {12, 17, 11}, {});
}

inline void write(IQ1_S, Group<256> x, Bytes<50>& out) {
  const auto fit = fit_iq1<32, 32>(x, {0.7, 0.9, 2});
  out.put_half(0, fit.d);
  out.put_planes<8>(2, fit.codes);
  for (int run = 0; run < 8; ++run) {
    const int at = 34 + 2 * run;
    for (int i = 0; i < 4; ++i) out.put(at, 3 * i, 3, fit.codes[4 * run + i] >> 8);
    out.put(at, 12, 3, fit.scales[run]);
    out.put(at, 15, 1, fit.codes[4 * run] >> kSignsBit);
  }
}

inline void write(IQ1_M, Group<256> x, Bytes<56>& out) {
  const auto fit = fit_iq1<8, 16>(x, {0.6, 1, 3});
  out.put_planes<8>(0, fit.codes);
  for (int i = 0; i < 32; ++i) {
    out.put(32, 4 * i, 3, fit.codes[i] >> 8);
    out.put(32, 4 * i + 3, 1, fit.codes[i] >> kSignsBit);
  }
  for (int i = 0; i < 16; ++i) out.put(48 + i / 4 * 2, i % 4 * 3, 3, fit.scales[i]);
  for (int i = 0; i < 4; ++i) out.put(48 + 2 * i, 12, 4, out.half(fit.d) >> 4 * i);
}

}  // namespace jaxggml::inline JAXGGML_TARGET::search
