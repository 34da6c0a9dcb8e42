// The sums of a batch of units, which each warp leaves in its scratch for the thread block to add.
#pragma once

#include "cuda/matmul/small_batch/pass.h"

namespace jaxggml::cuda {

class UnitSums {
  static constexpr int kUnitFloats = kUnitRows * kSmallBatchTokens;

 public:
  // Where a thread stores its four sums of the first unit; those of later ones follow.
  JAXGGML_FN static float4* own_place(uint8_t* scratch) {
    const uint32_t row = threadIdx.x % 32 / 4, token = threadIdx.x % 4 * 2;
    return reinterpret_cast<float4*>(reinterpret_cast<float*>(scratch) + index(0, row, token));
  }

  // A warp takes one pair of tokens of one set of 16 rows at a time. `work` is the first thread
  // group's.
  JAXGGML_FN static void finish(const SmallBatchPass& pass, const SmallBatchWork& work,
                                uint32_t split, uint32_t warp, uint32_t first_unit,
                                const float* scratches, float unit_of_sums) {
    const Product& product = pass.product;
    const uint32_t rows = product.up.rows, in_unit = threadIdx.x % kUnitRows;
    const uint32_t steps =
        min(pass.thread_group_warps.count, pass.steps - split * pass.thread_group_warps.count);
    const uint32_t warp_floats = pass.scratch_bytes / sizeof(float);
    const uint32_t pairs_log2 = (work.tokens > 2) + (work.tokens > 4);
#pragma unroll 1
    for (uint32_t task = warp;; task += blockDim.x / 32) {
      const uint32_t all_units = task >> pairs_log2 << work.gated;
      const uint32_t thread_group = all_units >> pass.batch_log2,
                     unit = all_units - (thread_group << pass.batch_log2);
      if (thread_group >= pass.thread_groups) break;
      const uint32_t token = 2 * (task & ((1 << pairs_log2) - 1)) + threadIdx.x % 32 / kUnitRows;
      const uint32_t to = __shfl_sync(~0u, pass.sums[0].data ? work.sums_row : work.job, token);
      const uint32_t group =
          work.group_of(first_unit + unit) + thread_group * pass.thread_group_step;
      const uint32_t row = group * kUnitRows + in_unit;
      if (group >= work.end_group || row >= rows || token >= work.tokens) continue;

      const uint32_t thread_group_floats = pass.thread_group_warps.count * warp_floats;
      const float* from =
          scratches + thread_group * thread_group_floats + index(unit, in_unit, token);
      const auto total = [&](const float* from) {
        float sum = 0;
#pragma unroll 4
        for (uint32_t step = 0; step < steps; ++step) sum += from[step * warp_floats];
        return unit_of_sums * sum;
      };
      if (pass.sums[0].data) {
        const uint64_t at = split * pass.sums[0].split_floats + uint64_t{to} * rows + row;
#pragma unroll 1
        for (uint32_t i = 0; i <= work.gated; ++i) {
          pass.sums[i].data[at] = total(from + i * kUnitFloats);
        }
      } else {
        const auto result_of = [&](const Stack& stack, const float* from) {
          const RowTerms terms = stack.terms(work.matrix, row);
          return terms(total(from));
        };
        const uint64_t at = uint64_t{to} * rows + row;
        const Residual::Bits residual = product.residual.at(at);
        float result = result_of(product.up, from);
        if (work.gated) result = product.glu(result_of(product.gate, from + kUnitFloats), result);
        product.out.store(at, product.residual.add(residual, result));
      }
    }
  }

 private:
  // Free of bank conflicts for both the stores and `finish`.
  JAXGGML_FN static uint32_t index(uint32_t unit, uint32_t row, uint32_t token) {
    return unit * kUnitFloats + (token / 2 * 8 + (row % 8 ^ token / 2 * 2)) * 4 + row / 8 * 2 +
           token % 2;
  }
};

}  // namespace jaxggml::cuda
