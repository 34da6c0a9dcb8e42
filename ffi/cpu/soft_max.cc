// soft_max on CPU. One thread handles each row.
#include <vector>

#include "cpu/operations.h"

namespace jaxggml::cpu {

void soft_max(const SoftMax& problem, const Kernels& kernels, const Workers& workers) {
  const size_t floats = round_up<size_t>(problem.length, 16);  // Whole cache lines.
  const int64_t work = 4 * floats;  // An exponential costs more than the usual value.
  std::vector<float> scratch(workers.threads_for(problem.rows * work) * floats);
  workers.for_each(problem.rows, work, [&](int64_t row, int thread) {
    kernels.soft_max(problem, row, &scratch[thread * floats]);
  });
}

}  // namespace jaxggml::cpu
