// Dot products with one token's float32 activations: for float formats, and for blocks at the
// highest precision.
#pragma once

#include "cuda/matvec/dot.cuh"

namespace jaxggml::cuda {

// The sum of weight(i) · x[i] over kCount values.
template <int kCount>
JAXGGML_FN float float_dot(auto weight, const float4* x) {
  float even = 0, odd = 0;
#pragma unroll
  for (int i = 0; i < kCount; i += 4) {
    const float4 four = x[i / 4];
    even = fmaf(weight(i + 2), four.z, fmaf(weight(i), four.x, even));
    odd = fmaf(weight(i + 3), four.w, fmaf(weight(i + 1), four.y, odd));
  }
  return even + odd;
}

template <uint32_t kValues>
JAXGGML_FN const float4* staged_floats(const LaneSpan& span, StagedTokens staged) {
  return reinterpret_cast<const float4*>(
      staged.first + float_offset(span.index * kValues, std::countr_zero(kValues)));
}

template <Blocked F>
struct ExactDot {
  using Format = F;

  JAXGGML_FN static void multiply(const LaneSpan& span, StagedTokens staged, auto release,
                                  float* sums) {
    const float4* x = staged_floats<kSpanValues>(span, staged);
    for_each_run<F>(span, release, [&](int r, const Run& run) JAXGGML_INLINE {
      sums[0] +=
          float_dot<kRunValues>([&](int i) { return value_of<F>(run, i); }, x + r * kRunValues / 4);
    });
  }
};

template <class F>
class FloatFormatDot {
  static constexpr uint32_t kValues = kFloatSpanBytes / F::kBytes, kVectorValues = 16 / F::kBytes;
  static constexpr int kVectors = kFloatSpanBytes / 16;

 public:
  using Format = F;

  JAXGGML_FN static void multiply(const LaneSpan& span, StagedTokens staged, auto release,
                                  float* sums) {
    const float4* x = staged_floats<kValues>(span, staged);
    const bool is_aligned = span.row_bytes % 16 == 0;
    float total = is_aligned ? 0 : multiply_singly(span, x);
    // Spans all start on the same bank, so neighbouring ones take their vectors in different
    // orders.
    const auto place = [&](int i) { return i ^ span.index % 4; };
    uint4 vectors[kVectors];
#pragma unroll
    for (int i = 0; i < kVectors; ++i) {
      const bool exists = is_aligned && place(i) * kVectorValues < span.columns;
      vectors[i] = exists ? reinterpret_cast<const uint4*>(span.bytes)[place(i)] : uint4{};
    }
    release();
#pragma unroll
    for (int i = 0; i < kVectors && is_aligned; ++i) {
      constexpr int kPerWord = 4 / F::kBytes;
      const uint32_t words[] = {vectors[i].x, vectors[i].y, vectors[i].z, vectors[i].w};
      const auto weight = [&](int j) { return F::value(words[j / kPerWord], j % kPerWord); };
      total += float_dot<kVectorValues>(weight, x + place(i) * (kVectorValues / 4));
    }
    sums[0] = F::kBytes == 1 ? total * span.tile_scale : total;
  }

 private:
  JAXGGML_FN static float multiply_singly(const LaneSpan& span, const float4* x) {
    const auto* values = reinterpret_cast<const typename F::Storage*>(span.bytes);
    const uint32_t turn = span.index * (4 / F::kBytes);
    float total = 0;
#pragma unroll 4
    for (uint32_t i = 0; i < kValues; ++i) {
      const uint32_t at = (i + turn) % kValues;
      if (at < span.columns)
        total = fmaf(F::value(values[at], 0), reinterpret_cast<const float*>(x)[at], total);
    }
    return total;
  }
};

}  // namespace jaxggml::cuda
