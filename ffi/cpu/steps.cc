// Hands each step's problem to its CPU kernels.
#include "cpu/context.h"
#include "cpu/operations.h"
#include "ops/attention.h"
#include "ops/conversions.h"
#include "ops/products.h"
#include "ops/rope.h"
#include "ops/rows.h"

namespace jaxggml::cpu {

void run(std::span<const MulMatStep> steps, const Context& c) {
  multiply(problems_of(steps), c.kernels, c.workers);
}

void run(const MulMatIdStep& step, const Context& c) {
  const Product product = problem_of(step);
  multiply({&product, 1}, c.kernels, c.workers);
}

void run(const MoeStep& step, const Context& c) { moe(problem_of(step), c.kernels, c.workers); }
void run(const RouteStep& step, const Context& c) { route(problem_of(step), c.workers); }
void run(const RmsNormStep& step, const Context& c) {
  rms_norm(problem_of(step), c.kernels, c.workers);
}
void run(const RopeStoreStep& step, const Context& c) { rope_store(problem_of(step), c.workers); }

void run(const FlashAttnStep& step, const Context& c) {
  attend(problem_of(step), c.kernels, c.workers);
}

void run(const SoftMaxStep& step, const Context& c) {
  soft_max(problem_of(step), c.kernels, c.workers);
}

void run(const DequantizeStep& step, const Context& c) {
  decode(problem_of(step), c.kernels, c.workers);
}

void run(const GetRowsStep& step, const Context& c) {
  decode(problem_of(step), c.kernels, c.workers);
}

void run(const QuantizeStep& step, const Context& c) {
  quantize(problem_of(step), c.kernels, c.workers);
}

void run(const SetRowsStep& step, const Context& c) {
  quantize(problem_of(step), c.kernels, c.workers);
}

void run(const SearchStep& step, const Context& c) {
  quantize_by_search(problem_of(step), c.kernels, c.workers);
}

}  // namespace jaxggml::cpu
