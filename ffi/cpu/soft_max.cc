#include "cpu/soft_max.h"

#include <vector>

#include "cpu/workers.h"

namespace jaxggml::cpu {

void soft_max(const SoftMax& problem, SoftMaxRow kernel, const Workers& workers) {
  const size_t floats = round_up<size_t>(problem.length, kRowPadding);
  const int64_t work = 4 * floats;  // An exponential costs more than the usual value.
  std::vector<float> scratch(workers.threads_for(problem.rows * work) * floats);
  workers.for_each(problem.rows, work, [&](int64_t row, int thread) {
    kernel(problem, row, &scratch[thread * floats]);
  });
}

}  // namespace jaxggml::cpu
