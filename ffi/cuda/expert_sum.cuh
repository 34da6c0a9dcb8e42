// The end of moe: the weighted sum of a token's experts, in the order of its ids.
#pragma once

#include "core/problems.h"
#include "cuda/floats.cuh"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {

// Stores kCount columns of the token's result, and gives them. The experts' outputs have type T.
// It waits for the previous kernel once it has the ids and weights, and then requests all else
// before it uses any, since for one token the time is that of the longest chain of loads.
template <class T, int kCount>
JAXGGML_FN Values<float, kCount> add_experts(const ExpertBlock& block, uint32_t token,
                                             uint32_t column) {
  constexpr uint32_t kExpertsAtOnce = 8;
  const Product& down = block.down;
  const uint32_t width = down.up.rows, used = down.set_size.count, first_job = token * used;
  const auto* outputs = static_cast<const T*>(down.out.data) + uint64_t{first_job} * width;
  const uint64_t at = uint64_t{token} * width + column;
  float sums[kCount] = {};
  Residual::Bits residuals[kCount];
  uint32_t shared_results[kCount], shared_weight;
  for (uint32_t first = 0; first < used; first += kExpertsAtOnce) {
    const auto slot = [&](uint32_t i) { return min(first + i, used - 1); };
    float weights[kExpertsAtOnce];
    block.weights.specialize([&](InputFloats given) {
#pragma unroll
      for (uint32_t i = 0; i < kExpertsAtOnce; ++i) {
        const float weight = given[first_job + slot(i)];
        const uint32_t id = down.ids[first_job + slot(i)];
        weights[i] = id < uint32_t(down.up.count) ? weight : 0;
      }
    });
    ptx::wait_for_previous_kernel();
    Values<T, kCount> rows[kExpertsAtOnce];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      residuals[i] = block.residual.at(at + i);
      shared_results[i] = block.shared_result.data ? block.shared_result.bits(at + i) : 0;
    }
    shared_weight = block.shared_weight_bits(token);
#pragma unroll
    for (uint32_t i = 0; i < kExpertsAtOnce; ++i) {
      const T* from = outputs + uint64_t{slot(i)} * width + column;
      rows[i] = *reinterpret_cast<const Values<T, kCount>*>(from);
    }
#pragma unroll
    for (uint32_t i = 0; i < kExpertsAtOnce * kCount; ++i) {
      const uint32_t expert = i / kCount;
      if (first + expert < used) {
        sums[i % kCount] += weights[expert] * rows[expert][i % kCount];
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kCount && block.shared_result.data; ++i) {
    sums[i] +=
        block.shared_weight_from(shared_weight) * block.shared_result.widen(shared_results[i]);
  }
  Values<float, kCount> results;
#pragma unroll
  for (int i = 0; i < kCount; ++i) results.values[i] = block.residual.add(residuals[i], sums[i]);
  store_floats(block.out, at, results);
  return results;
}

}  // namespace jaxggml::cuda
