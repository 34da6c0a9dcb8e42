// rms_norm on CPU. One thread handles each row.
#include "cpu/operations.h"
#include "cpu/results.h"

namespace jaxggml::cpu {

namespace {

JAXGGML_FN float factor_of(InputFloats row, const Norm& norm, int64_t columns) {
  // Several sums, so that the loop vectorizes.
  constexpr int kSums = 8;
  double sums[kSums] = {}, squares = 0;
  const int64_t whole = columns / kSums * kSums;
  for (int64_t i = 0; i < whole; i += kSums) {
    for (int j = 0; j < kSums; ++j) sums[j] += row[i + j] * row[i + j];
  }
  for (int64_t i = whole; i < columns; ++i) squares += row[i] * row[i];
  for (const double sum : sums) squares += sum;
  return norm.factor(squares, columns);
}

void apply_gate(InputFloats gate, float* results, int count, const Kernels& kernels) {
  for (int first = 0; first < count; first += kBandRows) {
    const int own = std::min(count - first, kBandRows);
    BandSums gates = {}, ups = {};
    gate.specialize([&](InputFloats known) {
      for (int i = 0; i < own; ++i) gates[i] = known[first + i], ups[i] = results[first + i];
    });
    kernels.glu({GluKind::kSwiglu}, gates, ups);
    std::copy_n(ups, own, results + first);
  }
}

// With a gate or a residual.
void finish_row(const Normalizing& problem, int64_t first, const Kernels& kernels) {
  problem.x.from(first).specialize([&](InputFloats row) {
    const float factor = factor_of(row, problem.norm, problem.columns);
    constexpr int64_t kStrip = 256;
    for (int64_t start = 0; start < problem.columns; start += kStrip) {
      const int count = std::min(kStrip, problem.columns - start);
      float results[kStrip];
      problem.norm.gain.specialize([&](InputFloats gain) {
        for (int i = 0; i < count; ++i) results[i] = row[start + i] * factor * gain[start + i];
      });
      if (problem.gate.data) apply_gate(problem.gate.from(first + start), results, count, kernels);
      store_results(results, count, problem.residual, problem.out, first + start);
    }
  });
}

}  // namespace

void normalize_row(InputFloats x, const Norm& norm, int64_t columns, OutputFloats out) {
  x.specialize([&](InputFloats row) {
    const float factor = factor_of(row, norm, columns);
    if (out.type == FloatType::kF32 && norm.gain.type == FloatType::kF32) {
      const auto* gain = static_cast<const float*>(norm.gain.data);
      for (int64_t i = 0; i < columns; ++i)
        static_cast<float*>(out.data)[i] = row[i] * factor * gain[i];
    } else {
      for (int64_t i = 0; i < columns; ++i) out.store(i, row[i] * factor * norm.gain[i]);
    }
  });
}

void rms_norm(const Normalizing& problem, const Kernels& kernels, const Workers& workers) {
  const int64_t columns = problem.columns;
  workers.for_each(problem.rows, columns * Workers::kFloatCost, [&](int64_t row, int) {
    if (problem.gate.data || problem.residual.values.data)
      return finish_row(problem, row * columns, kernels);
    normalize_row(problem.x.from(row * columns), problem.norm, columns,
                  problem.out.from(row * columns));
  });
}

}  // namespace jaxggml::cpu
