// rope on CPU. One thread handles each token.
#include "ops/rope.h"

#include "cpu/context.h"
#include "cpu/pieces.h"

namespace jaxggml::cpu {

void run(const RopeStep& step, const Context& context) {
  const Rope rope = problem_of(step);
  const int64_t token_cost = int64_t{rope.heads} * rope.columns * Workers::kFloatCost;
  Pieces<float> scratch(context.workers.threads_for(rope.tokens * token_cost),
                        int64_t{2} * rope.columns);
  context.workers.for_each(rope.tokens, token_cost, [&](int64_t token, int thread) {
    context.kernels.rope(rope, token, scratch[thread]);
  });
}

}  // namespace jaxggml::cpu
