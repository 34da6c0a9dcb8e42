// Arithmetic on registers and small matrices of floats. Part of kernels.cc.
#pragma once

#include "cpu/dots/dots.h"
#include "lanes/lanes.h"

namespace jaxggml::inline JAXGGML_TARGET {

JAXGGML_FN Floats splat(float x) { return x - Floats{}; }
JAXGGML_FN void store(float* to, Floats x) { memcpy(to, &x, sizeof x); }
JAXGGML_FN Floats larger(Floats a, Floats b) { return a > b ? a : b; }  // Or `b`, if one is NaN.

JAXGGML_FN float total(Floats x) {
  float even = 0, odd = 0;
  for (int i = 0; i < kWidth; i += 2) even += x[i], odd += x[i + 1];
  return even + odd;
}

JAXGGML_FN float largest(Floats x) {
  float most = x[0];
  for (int i = 1; i < kWidth; ++i) most = x[i] > most ? x[i] : most;
  return most;
}

JAXGGML_FN bool any(Ints x) {
  int32_t bits = 0;
  for (int i = 0; i < kWidth; ++i) bits |= x[i];
  return bits;
}

// exp(x) = power · (1 + rest), for x from kLowest to 0.
struct Exponential {
  static constexpr float kLowest = -87;

  JAXGGML_FN explicit Exponential(Floats x) {
    const Floats shifted = x * 1.44269504f + kRoundingBias, n = shifted - kRoundingBias;
    // The first part of ln 2 is short enough for an exact product.
    const Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    Floats series = splat(1.0f / 720);
    JAXGGML_UNROLL
    for (const float term : kTerms) series = series * r + term;
    rest = series * r;
    power = bits_as<Floats>(((bits_as<Ints>(shifted) + 127) & 0xFF) << 23);
  }

  JAXGGML_FN Floats value() const { return power * rest + power; }
  JAXGGML_FN Floats minus_one() const { return power * rest + (power - 1); }

  Floats power, rest;

 private:
  static constexpr float kTerms[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1};
};

// For x up to zero, or NaN.
JAXGGML_FN Floats exponential(Floats x) {
  const Floats lowest = splat(Exponential::kLowest);
  return x < lowest ? Floats{} : Exponential(larger(lowest, x)).value();
}

JAXGGML_FN Floats silu(Floats x) {
  const Floats falling = exponential(x < 0 ? x : -x);
  return (x < 0 ? x * falling : x) / (1 + falling);
}

JAXGGML_FN Floats hyperbolic_tangent(Floats x) {
  const Floats falling = larger(splat(Exponential::kLowest), x < 0 ? 2 * x : -2 * x);
  const Floats below_one = Exponential(falling).minus_one();
  return (x < 0 ? below_one : -below_one) / (below_one + 2);
}

template <class Float>
struct Rows {
  Float* data;
  int64_t pitch;

  JAXGGML_FN Float* operator[](int row) const { return data + row * pitch; }
  JAXGGML_FN Rows from(int row, int column) const { return {(*this)[row] + column, pitch}; }
  JAXGGML_FN operator Rows<const Float>() const { return {data, pitch}; }
};

// Calls `body.operator()<height>(first)` for bands of `count` rows, each at most kMost high.
template <int kMost>
JAXGGML_FN void for_each_band(int first, int count, auto body) {
  // Two bands of middling height keep the multipliers busier than a full one and a single row.
  for (; count >= kMost && (kMost < 3 || count != kMost + 1); first += kMost, count -= kMost) {
    body.template operator()<kMost>(first);
  }
  if constexpr (kMost > 1) for_each_band<kMost - 1>(first, count, body);
}

// c = a · bᵀ, for `columns` in fours and a `depth` in whole registers.
inline void multiply_by_rows(Rows<const float> a, Rows<const float> b, Rows<float> c, int rows,
                             int columns, int depth) {
  for_each_band<3>(0, rows, [&]<int kRows>(int row) {
    for (int column = 0; column < columns; column += 4) {
      Floats sums[kRows][4] = {};
      for (int k = 0; k < depth; k += kWidth) {
        JAXGGML_UNROLL
        for (int j = 0; j < 4; ++j) {
          const Floats right = load<Floats>(b[column + j] + k);
          JAXGGML_UNROLL
          for (int i = 0; i < kRows; ++i) sums[i][j] += load<Floats>(a[row + i] + k) * right;
        }
      }
      JAXGGML_UNROLL
      for (int i = 0; i < kRows; ++i) store_totals(c[row + i] + column, sums[i]);
    }
  });
}

// As a factor in `a`, this leaves out its row of `b`, even one that is not finite.
inline constexpr int32_t kLeftOutBits = INT32_MIN;  // Minus zero.

template <int kRows, int kRegisters, bool kLeavesOut>
JAXGGML_FN void multiply_patch(Rows<const float> a, Rows<const float> b, Rows<float> c, int depth,
                               const float* kept) {
  Sums sums[kRows][kRegisters] = {};
  for (int k = 0; k < depth; ++k) {
    JAXGGML_UNROLL
    for (int i = 0; i < kRows; ++i) {
      if (kLeavesOut && bits_as<int32_t>(a[i][k]) == kLeftOutBits) continue;
      JAXGGML_UNROLL
      for (int j = 0; j < kRegisters; ++j) sums[i][j] += a[i][k] * load<Sums>(b[k] + j * kDotLanes);
    }
  }
  JAXGGML_UNROLL
  for (int i = 0; i < kRows; ++i) {
    JAXGGML_UNROLL
    for (int j = 0; j < kRegisters; ++j) {
      float* to = c[i] + j * kDotLanes;
      const Sums result = kept ? kept[i] * load<Sums>(to) + sums[i][j] : sums[i][j];
      memcpy(to, &result, sizeof result);
    }
  }
}

// c = a · b, plus c times a factor for each row if there is `kept`. `columns` is a multiple of
// 16. Without kLeavesOut, kLeftOutBits is an ordinary zero.
template <bool kLeavesOut = false>
__attribute__((noinline)) void multiply_by_columns(Rows<const float> a, Rows<const float> b,
                                                   Rows<float> c, int rows, int columns, int depth,
                                                   const float* kept = nullptr) {
  for_each_band<kLeavesOut ? 1 : 6>(0, rows, [&]<int kRows>(int row) {
    int column = 0;
    const auto patches = [&]<int kRegisters> {
      for (; column + kRegisters * kDotLanes <= columns; column += kRegisters * kDotLanes) {
        multiply_patch<kRows, kRegisters, kLeavesOut>(a.from(row, 0), b.from(0, column),
                                                      c.from(row, column), depth,
                                                      kept ? kept + row : nullptr);
      }
    };
    // It takes eight independent sums to hide the latency of a multiply-add.
    constexpr bool kHas32Registers = kDotLanes == 16;
    if constexpr (kRows == 1) patches.template operator()<8>();
    if constexpr (kRows < 4 || kHas32Registers) patches.template operator()<4>();
    patches.template operator()<2>();
    if constexpr (kHas32Registers) patches.template operator()<1>();
  });
}

}  // namespace jaxggml::inline JAXGGML_TARGET
