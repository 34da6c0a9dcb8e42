// A product's activations, normalized, widened and rounded once for all its tasks.
#pragma once

#include <memory>

#include "cpu/operations.h"

namespace jaxggml::cpu {

class Activations {
 public:
  Activations(const Product& product, bool as_floats, bool as_rounded, const Kernels& kernels,
              const Workers& workers)
      : columns_(product.up.columns), spans_(ceil_div<int64_t>(columns_, kSpanValues)) {
    const int64_t rows = product.input_of(product.jobs - 1) + 1;
    const bool widen = product.x.type != FloatType::kF32 || product.norm.gain.data;
    if (!widen) floats_ = static_cast<const float*>(product.x.data);
    if (!widen && !as_rounded) return;

    // Floats that are only on their way to being rounded need one row per thread.
    const int64_t row_cost = columns_ * Workers::kFloatCost;
    const int64_t widened_rows = as_floats ? rows : workers.threads_for(rows * row_cost);
    if (widen) widened_.reset(new float[widened_rows * columns_]);
    if (widen) floats_ = widened_.get();
    if (as_rounded) rounded_.reset(new RoundedSpan[rows * spans_]);
    workers.for_each(rows, row_cost, [&, x = product.x](int64_t row, int thread) {
      const int64_t at = (widen && !as_floats ? thread : row) * columns_;
      if (product.norm.gain.data) {
        normalize_row(x.from(row * columns_), product.norm, columns_, {&widened_[at]});
      } else if (widen) {
        x.from(row * columns_).specialize([&](InputFloats values) {
          for (int64_t i = 0; i < columns_; ++i) widened_[at + i] = values[i];
        });
      }
      if (as_rounded) kernels.round(floats_ + at, columns_, &rounded_[row * spans_]);
    });
  }

  const float* floats(int64_t row) const { return floats_ + row * columns_; }
  const RoundedSpan* rounded(int64_t row) const { return &rounded_[row * spans_]; }

 private:
  int64_t columns_, spans_;
  const float* floats_ = nullptr;
  std::unique_ptr<float[]> widened_;
  std::unique_ptr<RoundedSpan[]> rounded_;
};

}  // namespace jaxggml::cpu
