// Scalar number types and helpers, with the same results on CPU and CUDA.
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#include <bit>

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#define JAXGGML_FN __device__ __forceinline__
#define JAXGGML_UNROLL _Pragma("unroll")
#else
// Always inlined, so that the linker never swaps in a copy built for another instruction set.
#define JAXGGML_FN inline __attribute__((always_inline))
#define JAXGGML_UNROLL _Pragma("GCC unroll 8")
#endif

namespace jaxggml {

template <class To, class From>
JAXGGML_FN To bits_as(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), &from, sizeof to);
  return to;
}

JAXGGML_FN float bfloat_to_float(uint32_t bits) { return bits_as<float>(bits << 16); }

JAXGGML_FN uint16_t float_to_bfloat(float x) {
#ifdef __CUDACC__
  return __bfloat16_as_ushort(__float2bfloat16_rn(x));
#else
  const uint32_t bits = bits_as<uint32_t>(x);
  return x != x ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

JAXGGML_FN float half_to_float(uint16_t bits) {
#ifdef __CUDACC__
  return __half2float(__ushort_as_half(bits));
#else
  // Free of branches, so that loops vectorize, and of subnormal floats, which XLA flushes.
  const uint32_t magnitude = bits & 0x7FFF;
  const uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00 ? 224u << 23 : 112u << 23);
  const uint32_t subnormal = bits_as<uint32_t>(static_cast<int>(magnitude) * 0x1p-24f);
  const uint32_t is_small = -static_cast<uint32_t>(magnitude < 0x400);
  return bits_as<float>((subnormal & is_small) | (normal & ~is_small) | (bits & 0x8000u) << 16);
#endif
}

// The code of `magnitude` in a smaller float type, rounded to nearest even, with no upper limit.
JAXGGML_FN uint32_t narrow_magnitude(float magnitude, int mantissa_bits, int bias) {
  const int dropped = 23 - mantissa_bits;
  const uint32_t bits = bits_as<uint32_t>(magnitude), smallest_normal = (128u - bias) << 23;
  if (bits < smallest_normal) {
    // Adding a number whose last bit is the subnormal step lets the hardware do the rounding.
    const uint32_t step_in_last_bit = smallest_normal + (dropped << 23);
    return bits_as<uint32_t>(magnitude + bits_as<float>(step_in_last_bit)) - step_in_last_bit;
  }
  const uint32_t rebiased = bits - ((127u - bias) << 23);
  return (rebiased + (1u << (dropped - 1)) - 1 + (rebiased >> dropped & 1)) >> dropped;
}

JAXGGML_FN uint16_t float_to_half(float x) {
#ifdef __CUDACC__
  return __half_as_ushort(__float2half_rn(x));
#else
  const uint32_t code = narrow_magnitude(fabsf(x), 10, 15);
  return (x != x ? 0x7E00 : code < 0x7C00 ? code : 0x7C00) | (bits_as<uint32_t>(x) >> 16 & 0x8000);
#endif
}

// For divisors below 2^126, or infinite. On CUDA it is within two ulps, and free of branches.
JAXGGML_FN float quotient(float dividend, float divisor) {
#ifdef __CUDACC__
  return __fdividef(dividend, divisor);
#else
  return dividend / divisor;
#endif
}

// One instruction on CUDA, even in files that are compiled without fused multiply-add.
JAXGGML_FN float multiply_add(float a, float b, float c) {
#ifdef __CUDACC__
  return __fmaf_rn(a, b, c);
#else
  return a * b + c;
#endif
}

// Clamps to [0, 1], and makes NaN 0. On CUDA it is a flag of the instruction before.
JAXGGML_FN float saturate(float x) {
#ifdef __CUDACC__
  return __saturatef(x);
#else
  const float raised = x > 0 ? x : 0;
  return raised < 1 ? raised : 1;
#endif
}

JAXGGML_FN float inverse_root(float x) {
#ifdef __CUDACC__
  return rsqrtf(x);
#else
  return 1 / sqrtf(x);
#endif
}

// Added to a small float, this leaves the nearest integer in the low bits of the sum.
inline constexpr float kRoundingBias = 0x1.8p23f;

// 2^-118: a lower limit for the peak of a group of activations, so that 127 / peak is finite.
inline constexpr int32_t kSmallestPeakBits = 9 << 23;

// The types of activations, biases and results.
enum class FloatType : int32_t { kF32, kF16, kBF16 };

constexpr int bytes_of(FloatType type) { return type == FloatType::kF32 ? 4 : 2; }

struct InputFloats {
  const void* data = nullptr;
  FloatType type = FloatType::kF32;

  JAXGGML_FN float operator[](int64_t i) const {
    if (type == FloatType::kF32) return static_cast<const float*>(data)[i];
    const uint16_t bits = static_cast<const uint16_t*>(data)[i];
    return type == FloatType::kF16 ? half_to_float(bits) : bfloat_to_float(bits);
  }

  // The same in two steps. A GPU waits for a load only where it is used, which is then the second.
  JAXGGML_FN uint32_t bits(int64_t i) const {
    if (type == FloatType::kF32) return bits_as<uint32_t>(static_cast<const float*>(data)[i]);
    return static_cast<const uint16_t*>(data)[i];
  }

  JAXGGML_FN float widen(uint32_t bits) const {
    if (type == FloatType::kF32) return bits_as<float>(bits);
    return type == FloatType::kF16 ? half_to_float(bits) : bfloat_to_float(bits);
  }

  constexpr InputFloats from(int64_t i) const {
    return {data ? static_cast<const char*>(data) + i * bytes_of(type) : nullptr, type};
  }

  // Calls `body` with a copy whose type is a constant, so that its loads have no branches between.
  JAXGGML_FN void specialize(auto body) const {
    if (type == FloatType::kF32) {
      body(InputFloats{data, FloatType::kF32});
    } else if (type == FloatType::kF16) {
      body(InputFloats{data, FloatType::kF16});
    } else {
      body(InputFloats{data, FloatType::kBF16});
    }
  }
};

struct OutputFloats {
  void* data = nullptr;
  FloatType type = FloatType::kF32;

  constexpr OutputFloats from(int64_t i) const {
    return {static_cast<char*>(data) + i * bytes_of(type), type};
  }

  JAXGGML_FN uint16_t narrow(float x) const {
    return type == FloatType::kF16 ? float_to_half(x) : float_to_bfloat(x);
  }

  JAXGGML_FN void store(int64_t i, float x) const {
    if (type == FloatType::kF32) {
      static_cast<float*>(data)[i] = x;
    } else {
      static_cast<uint16_t*>(data)[i] = narrow(x);
    }
  }

  // As in InputFloats.
  JAXGGML_FN void specialize(auto body) const {
    InputFloats{data, type}.specialize([&](InputFloats known) __attribute__((always_inline)) {
      body(OutputFloats{data, known.type});
    });
  }
};

// Divides numbers below 2^31 by `count` with one multiplication, where a GPU's division would take
// some twenty instructions.
struct FastDivisor {
  struct Result {
    uint32_t quotient, remainder;
  };

  FastDivisor(uint32_t count = 1)
      : count(count),
        shift(std::bit_width(count - 1)),
        inverse((uint64_t{1} << (31 + shift)) / count + 1) {}

  JAXGGML_FN Result divmod(uint32_t x) const {
    const uint32_t high = uint32_t(uint64_t{2 * x} * inverse >> 32) >> shift;
    return {high, x - high * count};
  }

  uint32_t count, shift, inverse;
};

template <class T>
constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

// Cuts `whole` into the fewest equal pieces of at most `most` each, and returns their size.
constexpr uint32_t even_split_size(uint32_t whole, uint32_t most) {
  return ceil_div(whole, ceil_div(whole, most));
}

template <class T>
constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

}  // namespace jaxggml
