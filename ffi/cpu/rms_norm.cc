// rms_norm on CPU: a row to a thread.
#include "cpu/operations.h"

namespace jaxggml::cpu {

void normalize_row(InputFloats x, const Norm& norm, int64_t columns, OutputFloats out) {
  x.specialize([&](InputFloats row) {
    double squares = 0;
    for (int64_t i = 0; i < columns; ++i) squares += row[i] * row[i];
    const float factor = norm.factor(squares, columns);
    for (int64_t i = 0; i < columns; ++i) out.store(i, row[i] * factor * norm.gain[i]);
  });
}

void rms_norm(const Normalizing& problem, const Workers& workers) {
  const int64_t columns = problem.columns;
  workers.for_each(problem.rows, columns, [&](int64_t row, int) {
    normalize_row(problem.x.from(row * columns), problem.norm, columns,
                  problem.out.from(row * columns));
  });
}

}  // namespace jaxggml::cpu
