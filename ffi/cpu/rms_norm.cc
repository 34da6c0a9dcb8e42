// rms_norm on CPU. One thread handles each row.
#include "cpu/operations.h"

namespace jaxggml::cpu {

void normalize_row(InputFloats x, const Norm& norm, int64_t columns, OutputFloats out) {
  x.specialize([&](InputFloats row) {
    // Several sums, so that the loop vectorizes.
    constexpr int kSums = 8;
    double sums[kSums] = {}, squares = 0;
    const int64_t whole = columns / kSums * kSums;
    for (int64_t i = 0; i < whole; i += kSums) {
      for (int j = 0; j < kSums; ++j) sums[j] += row[i + j] * row[i + j];
    }
    for (int64_t i = whole; i < columns; ++i) squares += row[i] * row[i];
    for (const double sum : sums) squares += sum;
    const float factor = norm.factor(squares, columns);
    if (out.type == FloatType::kF32 && norm.gain.type == FloatType::kF32) {
      const auto* gain = static_cast<const float*>(norm.gain.data);
      for (int64_t i = 0; i < columns; ++i)
        static_cast<float*>(out.data)[i] = row[i] * factor * gain[i];
    } else {
      for (int64_t i = 0; i < columns; ++i) out.store(i, row[i] * factor * norm.gain[i]);
    }
  });
}

void rms_norm(const Normalizing& problem, const Workers& workers) {
  const int64_t columns = problem.columns;
  workers.for_each(problem.rows, columns * Workers::kFloatCost, [&](int64_t row, int) {
    normalize_row(problem.x.from(row * columns), problem.norm, columns,
                  problem.out.from(row * columns));
  });
}

}  // namespace jaxggml::cpu
