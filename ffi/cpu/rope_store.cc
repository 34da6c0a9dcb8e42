// rope_store on CPU. One thread handles each head.
#include "cpu/operations.h"
#include "cpu/single_thread.h"
#include "formats/rope_head.h"

namespace jaxggml::cpu {

void rope_store(const RopeStore& problem, const Workers& workers) {
  // It rotates and encodes one value at a time.
  const int64_t head_cost = int64_t{16} * Workers::kFloatCost * problem.heads[0].rows.columns;
  workers.for_each(problem.count, head_cost, [&](int64_t head, int) {
    float scratch[kMostRopeColumns];
    RopeHead<SingleThread>(problem, head, scratch).run([](auto...) {});
  });
}

}  // namespace jaxggml::cpu
