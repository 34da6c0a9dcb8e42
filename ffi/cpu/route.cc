// route on CPU. One thread handles each token.
#include <vector>

#include "core/router.h"
#include "cpu/operations.h"
#include "cpu/single_thread.h"

namespace jaxggml::cpu {

void route(const Routing& routing, const Workers& workers) {
  const int64_t work = int64_t{routing.experts} * routing.used;
  const size_t words = round_up<size_t>(routing.scratch_words(), 16);  // Whole cache lines.
  std::vector<int32_t> scratch(workers.threads_for(routing.tokens * work) * words);
  workers.for_each(routing.tokens, work, [&](int64_t token, int thread) {
    Router<SingleThread>(routing, token, &scratch[thread * words]).run();
  });
}

}  // namespace jaxggml::cpu
