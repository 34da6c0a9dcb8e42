// Helpers for floats of each width, as scalars and as vectors.
#pragma once

#include <algorithm>
#include <array>
#include <type_traits>

#include "core/numeric.h"
#include "cuda/factors.h"

namespace jaxggml::cuda {

inline constexpr float kLog2E = 1.44269504f;

// These two flush results below 2^-126 to zero.

JAXGGML_FN float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

JAXGGML_FN float fast_exp(float x) { return fast_exp2(x * kLog2E); }

// Its relative error, 2^-11, is that of rounding to float16.
JAXGGML_FN float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

JAXGGML_FN uint32_t bfloat_pair(float low, float high) {
  return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
}

JAXGGML_FN uint32_t half_pair(float low, float high) {
  return bits_as<uint32_t>(__floats2half2_rn(low, high));
}

template <Factors kFactors>
JAXGGML_FN uint32_t pair_of(float low, float high) {
  return kFactors == Factors::kHalf ? half_pair(low, high) : bfloat_pair(low, high);
}

// codes · factor + addend, for two bfloat16 codes.
class PairScaler {
 public:
  JAXGGML_FN explicit PairScaler(float factor, float addend = -0.0f)
      : terms_(__floats2bfloat162_rn(factor, addend)) {}

  JAXGGML_FN uint32_t operator()(uint32_t codes) const {
    return bits_as<uint32_t>(
        __hfma2(bits_as<__nv_bfloat162>(codes), __low2bfloat162(terms_), __high2bfloat162(terms_)));
  }

 private:
  __nv_bfloat162 terms_;
};

// Neighbouring values, as one load or store moves them.
template <class T, int kCount>
struct alignas(std::min<size_t>(16, kCount * sizeof(T))) Values {
  T values[kCount];

  JAXGGML_FN float operator[](int i) const { return static_cast<float>(values[i]); }

  JAXGGML_FN uint32_t bfloat_word(int i) const {
    if constexpr (std::is_same_v<T, __nv_bfloat16>) {
      return bits_as<std::array<uint32_t, kCount / 2>>(*this)[i];
    }
    return bfloat_pair((*this)[2 * i], (*this)[2 * i + 1]);
  }
};

using Eight = Values<float, 8>;

template <class A, class B, int kCount>
JAXGGML_FN float dot_of(const Values<A, kCount>& a, const Values<B, kCount>& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sum = fmaf(a[i], b[i], sum);
  return sum;
}

#pragma nv_exec_check_disable
template <class Visitor>
__host__ JAXGGML_FN void visit_float_type(FloatType type, Visitor visitor) {
  if (type == FloatType::kBF16) {
    visitor(__nv_bfloat16{});
  } else if (type == FloatType::kF16) {
    visitor(__half{});
  } else {
    visitor(float{});
  }
}

// The kCount values from `at` on, which is a multiple of kCount.
template <int kCount>
JAXGGML_FN Values<float, kCount> load_floats(InputFloats from, uint64_t at) {
  Values<float, kCount> wide;
  visit_float_type(from.type, [&]<class T>(T) {
    const auto stored =
        *reinterpret_cast<const Values<T, kCount>*>(static_cast<const T*>(from.data) + at);
#pragma unroll
    for (int i = 0; i < kCount; ++i) wide.values[i] = stored[i];
  });
  return wide;
}

template <int kCount>
JAXGGML_FN void store_floats(OutputFloats to, uint64_t at, const Values<float, kCount>& wide) {
  visit_float_type(to.type, [&]<class T>(T) {
    Values<T, kCount> narrow;
#pragma unroll
    for (int i = 0; i < kCount; ++i) narrow.values[i] = T(wide[i]);
    *reinterpret_cast<Values<T, kCount>*>(static_cast<T*>(to.data) + at) = narrow;
  });
}

}  // namespace jaxggml::cuda
