// rope_store on CPU: a head to a thread.
#include "cpu/alone.h"
#include "cpu/operations.h"
#include "formats/rope_head.h"

namespace jaxggml::cpu {

void rope_store(const RopeStore& problem, const Workers& workers) {
  workers.for_each(problem.count, problem.heads[0].rows.columns, [&](int64_t head, int) {
    float scratch[kMostRopeColumns];
    RopeHead<Alone>(problem, head, scratch).run([] {});
  });
}

}  // namespace jaxggml::cpu
