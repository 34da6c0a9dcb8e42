// moe on CPU: two products, each for the routed and the shared experts together, then each token's
// weighted sum.
#include <algorithm>

#include "cpu/operations.h"
#include "cpu/results.h"

namespace jaxggml::cpu {
namespace {

constexpr int64_t kColumnsAtOnce = 256;

void add_experts(const ExpertBlock& block, int64_t token, int64_t column, int count) {
  const Product& down = block.down;
  const int64_t width = down.up.rows, used = down.set_size.count, at = token * width + column;
  float sums[kColumnsAtOnce] = {};
  for (int64_t job = token * used; job < (token + 1) * used; ++job) {
    if (down.matrix_of(job) < 0) continue;
    const float weight = block.weights[job];
    InputFloats{down.out.data, down.out.type}.specialize([&](InputFloats outputs) {
      for (int i = 0; i < count; ++i) sums[i] += weight * outputs[job * width + column + i];
    });
  }
  if (block.shared_result.data) {
    const float weight = block.shared_weight_from(block.shared_weight_bits(token));
    for (int i = 0; i < count; ++i) sums[i] += weight * block.shared_result[at + i];
  }
  store_results(sums, count, block.residual, block.out, at);
}

}  // namespace

void moe(const ExpertBlock& block, const Kernels& kernels, const Workers& workers) {
  const size_t kinds = block.shared_hidden.jobs ? 2 : 1;
  const Product hidden[] = {block.hidden, block.shared_hidden};
  const Product down[] = {block.down, block.shared_down};
  multiply({hidden, kinds}, kernels, workers);
  multiply({down, kinds}, kernels, workers);
  const int64_t width = block.down.up.rows, terms = width * block.down.set_size.count;
  workers.for_each(block.tokens, terms * Workers::kFloatCost, [&](int64_t token, int) {
    for (int64_t column = 0; column < width; column += kColumnsAtOnce) {
      add_experts(block, token, column, std::min(kColumnsAtOnce, width - column));
    }
  });
}

}  // namespace jaxggml::cpu
