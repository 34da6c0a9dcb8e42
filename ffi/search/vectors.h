// Arithmetic for the searches, in which each lane of a register works on a block of its own.
//
// So they read as scalar code, and no sum crosses lanes. As they are also compiled without fused
// multiply-add, every instruction set gives the same bytes.
#pragma once

#include <utility>

#include "lanes/lanes.h"

namespace jaxggml::inline JAXGGML_TARGET::search {

inline constexpr float kInfinity = __builtin_inff();

JAXGGML_FN Floats all(float x) { return x - Floats{}; }

template <class Vector>
JAXGGML_FN Vector from_lanes(auto lane) {
  return [&]<int... i>(std::integer_sequence<int, i...>) __attribute__((always_inline)) {
    return Vector{lane(i)...};
  }(std::make_integer_sequence<int, kWidth>{});
}

// Where `a` is NaN, these two give `b`.
JAXGGML_FN Floats lesser(Floats a, Floats b) { return a < b ? a : b; }
JAXGGML_FN Floats greater(Floats a, Floats b) { return a > b ? a : b; }

JAXGGML_FN Floats clamp(Floats x, float low, float high) {
  Floats lows = all(low), highs = all(high);
#if defined(__x86_64__) && !defined(__clang__)
  // Against a bound that it knows, GCC compares and blends where one instruction would do.
  asm("" : "+v"(lows), "+v"(highs));
#endif
  return lesser(greater(x, lows), highs);
}

JAXGGML_FN Floats magnitude(Floats x) { return bits_as<Floats>(bits_as<Ints>(x) & INT32_MAX); }

JAXGGML_FN Floats with_sign_of(Floats sign, Floats magnitude) {
  return bits_as<Floats>(bits_as<Ints>(magnitude) | (bits_as<Ints>(sign) & INT32_MIN));
}

JAXGGML_FN Floats root(Floats x) {
  return from_lanes<Floats>([&](int lane) { return __builtin_sqrtf(x[lane]); });
}

JAXGGML_FN Ints to_ints(Floats x) { return __builtin_convertvector(x, Ints); }
JAXGGML_FN Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }

JAXGGML_FN Floats ratio_or_zero(Floats a, Floats b) { return b != 0 ? a / b : Floats{}; }

JAXGGML_FN Floats nearest_integer(Floats x, float low, float high) {
  return clamp(x, low, high) + kRoundingBias - kRoundingBias;
}

// A float type with few bits, whose values are held as float32.
struct SmallFloat {
  int mantissa_bits;
  int bias;
  float largest;

  JAXGGML_FN float smallest_normal() const { return bits_as<float>((128 - bias) << 23); }
  JAXGGML_FN float smallest() const { return smallest_normal() / (1 << mantissa_bits); }

  // Saturates. Adding a number whose last bit is the type's step lets the hardware do the rounding.
  JAXGGML_FN Floats nearest(Floats x) const {
    const Floats size = clamp(magnitude(x), 0, largest);
    const Floats binade = bits_as<Floats>(bits_as<Ints>(size) & 0x7F800000);
    const Floats big = clamp(binade, smallest_normal(), largest) * float(1 << (23 - mantissa_bits));
    return with_sign_of(x, size + big - big);
  }

  // The exponent and mantissa of a value that `nearest` gave.
  JAXGGML_FN Ints code(Floats x) const {
    const Floats size = magnitude(x);
    const Ints normal = (bits_as<Ints>(size) - ((127 - bias) << 23)) >> (23 - mantissa_bits);
    const Ints subnormal = to_ints(clamp(size, 0, smallest_normal()) / smallest());
    return size < smallest_normal() ? subnormal : normal;
  }
};

inline constexpr SmallFloat kHalf = {10, 15, 65504}, kE4M3 = {3, 7, 448}, kE2M1 = {1, 1, 6};

// For each lane, the best of the candidates so far: the first of those with the least error.
template <int kCount>
struct Best {
  Floats error = all(kInfinity);
  Floats values[kCount] = {};

  JAXGGML_FN void offer(Floats its_error, const Floats (&candidate)[kCount]) {
    const Ints better = its_error < error;
    error = better ? its_error : error;
    for (int i = 0; i < kCount; ++i) values[i] = better ? candidate[i] : values[i];
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET::search
