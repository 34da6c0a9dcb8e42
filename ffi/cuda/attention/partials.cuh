// Merges a row's softmax states over separate ranges of positions, and stores the result.
#pragma once

#include "cuda/attention/splits.cuh"
#include "cuda/floats.cuh"
#include "cuda/registers.cuh"

namespace jaxggml::cuda {

// Until a logit passes its row's peak by this much, the peak stays, which saves rescaling.
inline constexpr float kPeakSlack = 5;

JAXGGML_FN float* partial_at(const AttentionPass& pass, uint32_t pool, uint32_t slot, uint32_t head,
                             uint32_t row) {
  const uint32_t line = (pool * 2 * pass.block_groups.count + slot) * pass.round.heads.count +
                        head - pass.round.first_head;
  return pass.partials + (line * pass.rows + row) * partial_floats(pass.value_columns);
}

template <int kCount>
__device__ __noinline__ void store_unaligned(OutputFloats out, int64_t at, int count,
                                             Values<float, kCount> values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (i < count) out.store(at + i, values[i]);
  }
}

// Neighbouring lanes hold a block of the row between them, and all call this together.
template <int kCount>
JAXGGML_FN void store_transformed(OutputFloats out, int64_t at, Values<float, kCount> x) {
  constexpr uint32_t kLanes = kValueHadamardWidth / kCount;
  const uint32_t lane = threadIdx.x % 32, lanes = ((1u << kLanes) - 1) << (lane & ~(kLanes - 1));
#pragma unroll
  for (int distance = 1; distance < kValueHadamardWidth; distance *= 2) {
    const Values<float, kCount> own = x;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float other = distance < kCount ? own[(i ^ distance) % kCount]
                                            : __shfl_xor_sync(lanes, own[i], distance / kCount);
      x.values[i] = (lane * kCount + i) & distance ? other - own[i] : other + own[i];
    }
  }
  visit_float_type(out.type, [&]<class T>(T) JAXGGML_INLINE {
    Values<T, kCount> results;
#pragma unroll
    for (int i = 0; i < kCount; ++i) results.values[i] = T(x[i] * kValueHadamardFactor);
    *reinterpret_cast<Values<T, kCount>*>(static_cast<T*>(out.data) + at) = results;
  });
}

// A tile's epilogue has many groups, which share one copy of the code.
__device__ __noinline__ inline void store_transformed(OutputFloats out, int64_t at,
                                                      Values<float, 8> x) {
  store_transformed<8>(out, at, x);
}

// Stores a query's results times `factor`. `for_each_group(visit)` calls `visit(column, values)`
// for groups of kCount, which may lie past the row's end. Neighbouring lanes have the next groups.
template <int kCount>
JAXGGML_FN void store_results(const Attention& a, Query query, float factor, auto for_each_group) {
  const int64_t row = a.row_of(query) * a.value_columns;
  const auto scaled = [&]<class T>(T, const float (&values)[kCount]) {
    Values<T, kCount> results;
#pragma unroll
    for (int i = 0; i < kCount; ++i) results.values[i] = T(values[i] * factor);
    return results;
  };
  if (a.hadamard) {
    return for_each_group([&](uint32_t column, const auto& values) {
      if (column < a.value_columns) store_transformed(a.out, row + column, scaled(float{}, values));
    });
  }
  if (a.value_columns % kCount) [[unlikely]] {
    return for_each_group([&](uint32_t column, const auto& values) {
      store_unaligned(a.out, row + column, a.value_columns - column, scaled(float{}, values));
    });
  }
  visit_float_type(a.out.type, [&]<class T>(T type) JAXGGML_INLINE {
    for_each_group([&](uint32_t column, const auto& values) {
      auto* to = reinterpret_cast<Values<T, kCount>*>(static_cast<T*>(a.out.data) + row + column);
      if (column < a.value_columns) *to = scaled(type, values);
    });
  });
}

// A warp's merge of kColumns columns of one row. Its kGroups groups of lanes take the parts in
// turn.
template <uint32_t kGroups>
class Merge {
  static constexpr uint32_t kLanes = 32 / kGroups;

 public:
  static constexpr uint32_t kColumns = 4 * kLanes;

  // `part(i)` points to a partial.
  JAXGGML_FN Merge(uint32_t parts, uint32_t first_column, auto part)
      : column_(first_column + threadIdx.x % kLanes * 4) {
#pragma unroll 1
    for (uint32_t first = threadIdx.x % 32 / kLanes; first < parts; first += kGroups * kAtOnce) {
      float2 states[kAtOnce];
      float4 values[kAtOnce];
      float peak = softmax_.peak;
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float* from = part(min(first + kGroups * i, parts - 1));
        states[i] = *reinterpret_cast<const float2*>(from);
        values[i] = *reinterpret_cast<const float4*>(from + kPartialHeadFloats + column_);
        peak = fmaxf(peak, states[i].x);
      }
      raise(peak);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float weight = first + kGroups * i < parts ? weight_of(states[i].x) : 0;
        softmax_.sum += weight * states[i].y;
        values_[0] += weight * values[i].x, values_[1] += weight * values[i].y;
        values_[2] += weight * values[i].z, values_[3] += weight * values[i].w;
      }
    }
    if constexpr (kGroups == 1) return;
    raise(max_of_lanes<kLanes>(softmax_.peak));
    softmax_.sum = sum_of_lanes<kLanes>(softmax_.sum);
#pragma unroll
    for (float& value : values_) value = sum_of_lanes<kLanes>(value);
  }

  JAXGGML_FN void store_result(const Attention& attention, Query query) const {
    if (threadIdx.x % 32 >= kLanes) return;
    const float factor = softmax_.finish(attention, query, /*store_logsumexp=*/column_ == 0);
    store_results<4>(attention, query, factor, [&](auto visit) { visit(column_, values_); });
  }

  JAXGGML_FN void store_partial(const Attention& attention, float* to) const {
    if (threadIdx.x % 32 >= kLanes || column_ >= round_up(attention.value_columns, kMergeColumns)) {
      return;
    }
    if (column_ == 0) *reinterpret_cast<float2*>(to) = {softmax_.peak, softmax_.sum};
    *reinterpret_cast<float4*>(to + kPartialHeadFloats + column_) = {values_[0], values_[1],
                                                                     values_[2], values_[3]};
  }

 private:
  static constexpr int kAtOnce = 4;

  JAXGGML_FN float weight_of(float peak) const {
    return fast_exp(peak - Softmax::base(softmax_.peak));
  }

  JAXGGML_FN void raise(float peak) {
    const float kept = fast_exp(softmax_.peak - Softmax::base(peak));
    softmax_ = {peak, softmax_.sum * kept};
#pragma unroll
    for (float& value : values_) value *= kept;
  }

  const uint32_t column_;
  Softmax softmax_;
  float values_[4] = {};
};

}  // namespace jaxggml::cuda
