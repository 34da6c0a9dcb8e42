// The last step of a product on CPU: adds the residual and stores the results.
#pragma once

#include "core/problems.h"

namespace jaxggml::cpu {

// Adds the residual to `count` results, and writes them from index `at`.
inline void store_results(float* __restrict results, int count, Residual residual, OutputFloats out,
                          int64_t at) {
  if (residual.values.data) {
    residual.values.specialize([&](InputFloats values) {
      for (int i = 0; i < count; ++i) results[i] = values[at + i] + residual.factor * results[i];
    });
  } else {
    for (int i = 0; i < count; ++i) results[i] *= residual.factor;
  }
  if (out.type == FloatType::kF32) {
    memcpy(out.from(at).data, results, count * sizeof(float));
  } else {
    for (int i = 0; i < count; ++i) out.store(at + i, results[i]);
  }
}

}  // namespace jaxggml::cpu
