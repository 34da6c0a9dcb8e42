// Brings queries to shared memory, in the type that they are multiplied in.
#pragma once

#include <cfloat>

#include "cuda/attention/pass.h"
#include "cuda/attention/unpack.cuh"

namespace jaxggml::cuda {

// The first `count` of eight values, then zeros.
inline __device__ __noinline__ Values<float, 8> load_unaligned(InputFloats x, int64_t at, int count) {
  Values<float, 8> eight;
#pragma unroll
  for (int i = 0; i < 8; ++i) eight.values[i] = i < count ? x[at + i] : 0;
  return eight;
}

// kLanes neighbouring lanes hold a query of up to kColumns values, in chunks of 8.
template <int kLanes, int kColumns>
class QueryRow {
 public:
  JAXGGML_FN QueryRow(const Attention& a, Query query) {
    const int64_t row = a.row_of(query) * a.key_columns;
    if (a.key_columns % 8) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const auto eight = load_unaligned(a.q, row + 8 * chunk_of(i), a.key_columns - 8 * chunk_of(i));
        memcpy(values_[i], &eight, sizeof eight);
      }
      return;
    }
    visit_float_type(a.q.type, [&]<class T>(T) JAXGGML_INLINE {
      const auto* chunks = reinterpret_cast<const Values<T, 8>*>(static_cast<const T*>(a.q.data) + row);
      Values<T, 8> loaded[kChunks] = {};
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        if (8 * chunk_of(i) < a.key_columns) loaded[i] = chunks[chunk_of(i)];
      }
      for_each_value([&](int i, int j) { values_[i][j] = loaded[i][j]; });
    });
  }

  // Writes the first `columns`, each chunk to `place(chunk)`. Gives the factor, always positive,
  // that turns their dot products into scaled ones. `Out` is float32, or stands for `factors`.
  template <class Out>
  JAXGGML_FN float store(float scale, Factors factors, uint32_t columns, auto place) const {
    // For float16, a power of two takes the peak to between 2^14 and 2^15.
    const uint32_t exponent = factors == Factors::kHalf ? max(peak_bits() >> 23, 27) : 141;
    const float sign = scale == 0 ? 0 : copysignf(1, scale);
    const float gain = sign * bits_as<float>((268 - exponent) << 23);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (8 * chunk_of(i) >= columns) continue;
      const auto value = [&](int j) { return values_[i][j] * gain; };
      if (sizeof(Out) == 2 && factors == Factors::kHalf) {
        const auto pair = [&](int j) { return half_pair(value(j), value(j + 1)); };
        shared_at<uint4>(place(chunk_of(i))) = {pair(0), pair(2), pair(4), pair(6)};
      } else {
        store_values<Out, 8>(place(chunk_of(i)), value);
      }
    }
    return fmaxf(fabsf(scale) * bits_as<float>((exponent - 14) << 23), FLT_MIN);
  }

 private:
  static constexpr int kChunks = ceil_div(kColumns, 8 * kLanes);

  JAXGGML_FN static uint32_t chunk_of(int i) { return i * kLanes + threadIdx.x % kLanes; }

  JAXGGML_FN static void for_each_value(auto visit) {
#pragma unroll
    for (int i = 0; i < 8 * kChunks; ++i) visit(i / 8, i % 8);
  }

  JAXGGML_FN uint32_t peak_bits() const {
    float peak = 0;
    for_each_value([&](int i, int j) { peak = fmaxf(peak, fabsf(values_[i][j])); });
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) {
      peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, distance));
    }
    return bits_as<uint32_t>(peak);
  }

  float values_[kChunks][8];
};

}  // namespace jaxggml::cuda
