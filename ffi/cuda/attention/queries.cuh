// Brings queries to shared memory, in the type that they are multiplied in.
#pragma once

#include <cfloat>

#include "cuda/attention/pass.h"
#include "cuda/attention/unpack.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {

// The first `count` of eight values, then zeros.
inline __device__ __noinline__ Values<float, 8> load_unaligned(InputFloats x, int64_t at,
                                                               int count) {
  Values<float, 8> eight;
#pragma unroll
  for (int i = 0; i < 8; ++i) eight.values[i] = i < count ? x[at + i] : 0;
  return eight;
}

// kLanes neighbouring lanes hold a query of up to kColumns values, in chunks of 8.
template <int kLanes, int kColumns>
class QueryRow {
 public:
  // Only starts the loads.
  JAXGGML_FN void load(const Attention& a, Query query) {
    const int64_t row = a.row_of(query) * a.key_columns;
    if (a.key_columns % 8) [[unlikely]] {
      type_ = FloatType::kF32;
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        const auto eight =
            load_unaligned(a.q, row + 8 * chunk_of(i), a.key_columns - 8 * chunk_of(i));
        memcpy(bytes_[i], &eight, sizeof eight);
      }
      return;
    }
    type_ = a.q.type;
    const auto* from = static_cast<const char*>(a.q.data) + row * bytes_of(type_);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const auto* chunk = reinterpret_cast<const uint4*>(from + 8 * chunk_of(i) * bytes_of(type_));
      const bool in_row = 8 * chunk_of(i) < a.key_columns;
      bytes_[i][0] = in_row ? chunk[0] : uint4{};
      bytes_[i][1] = in_row && type_ == FloatType::kF32 ? chunk[1] : uint4{};
    }
  }

  // In place of `load`: writes the first `columns` of these values to `row`, and holds what it
  // wrote.
  JAXGGML_FN void take(const Values<float, 8>* chunks, OutputFloats row, uint32_t columns) {
    type_ = FloatType::kF32;
    visit_float_type(row.type, [&]<class T>(T) JAXGGML_INLINE {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        Values<T, 8> narrow;
        Values<float, 8> wide;
#pragma unroll
        for (int j = 0; j < 8; ++j) wide.values[j] = narrow.values[j] = T(chunks[i][j]);
        memcpy(bytes_[i], &wide, sizeof wide);
        if (8 * chunk_of(i) < columns) static_cast<Values<T, 8>*>(row.data)[chunk_of(i)] = narrow;
      }
    });
  }

  // Writes the first `columns`, 16 bytes at a time, by `put(index, bytes)`. Gives the factor,
  // always positive, that turns their dot products into scaled ones. `Out` is float32, or stands
  // for `factors`.
  template <class Out>
  JAXGGML_FN float store(float scale, Factors factors, uint32_t columns, auto put) const {
    float values[kChunks][8];
    visit_float_type(type_, [&]<class T>(T) JAXGGML_INLINE {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        Values<T, 8> eight;
        memcpy(&eight, bytes_[i], sizeof eight);
#pragma unroll
        for (int j = 0; j < 8; ++j) values[i][j] = eight[j];
      }
    });
    // For float16, a power of two takes the peak to between 2^14 and 2^15.
    const uint32_t exponent = factors == Factors::kHalf ? max(peak_bits(values) >> 23, 27) : 141;
    const float sign = scale == 0 ? 0 : copysignf(1, scale);
    const float gain = sign * bits_as<float>((268 - exponent) << 23);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      if (8 * chunk_of(i) >= columns) continue;
      const auto value = [&](int j) { return values[i][j] * gain; };
      if constexpr (sizeof(Out) == 4) {
        put(2 * chunk_of(i), chunk_from<Out>(value, 0));
        put(2 * chunk_of(i) + 1, chunk_from<Out>(value, 4));
      } else {
        put(chunk_of(i),
            factors == Factors::kHalf ? chunk_from<__half>(value, 0) : chunk_from<Out>(value, 0));
      }
    }
    return fmaxf(fabsf(scale) * bits_as<float>((exponent - 14) << 23), FLT_MIN);
  }

 private:
  static constexpr int kChunks = ceil_div(kColumns, 8 * kLanes);

  JAXGGML_FN static uint32_t chunk_of(int i) { return i * kLanes + threadIdx.x % kLanes; }

  JAXGGML_FN static uint32_t peak_bits(const float (&values)[kChunks][8]) {
    float peak = 0;
#pragma unroll
    for (int i = 0; i < 8 * kChunks; ++i) peak = fmaxf(peak, fabsf(values[i / 8][i % 8]));
    return bits_as<uint32_t>(max_of_lanes<1, kLanes>(peak));
  }

  FloatType type_;
  uint4 bytes_[kChunks][2];
};

}  // namespace jaxggml::cuda
