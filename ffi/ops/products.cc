#include "ops/products.h"

#include "ops/blocks.h"

namespace jaxggml {
namespace {

// Half of each matrix's rows, as a stack of its own.
Stack half_of(Stack stack, int32_t which) {
  const bool tiled = stack.scale.row_shift == kScaleTileLog2;
  require(stack.rows % (tiled ? 2 << kScaleTileLog2 : 32) == 0, "merged halves must be aligned");
  stack.rows /= 2;
  const int32_t first = which * stack.rows;
  stack.data = stack.row(0, first);
  stack.bias = stack.bias.from(first);
  if (stack.scale.data) stack.scale.data = stack.scale.at(0, first);
  return stack;
}

// All but the weights, from the members that every product's step has.
Product product_of(const auto& step, int64_t sets, int64_t set_size, const Array& out) {
  require(step.glu_number >= 0 && step.glu_number < int64_t(GluKind::kCount), "unknown glu");
  return {.glu = {GluKind(step.glu_number), step.glu_alpha, step.glu_limit},
          .x = step.x.input(),
          .norm = {step.gain.input(), step.epsilon},
          .out = out.output(),
          .jobs = uint32_t(narrow(sets * set_size)),
          .set_size = narrow(set_size),
          .exact = step.exact};
}

Product batched_product_of(const auto& step) {
  require(step.w.matrices == step.size.G && (!step.gate || step.gate.matrices == step.size.G),
          "x must have one batch per matrix");
  Product product = product_of(step, step.size.G, step.size.M, step.y);
  product.up = stack_of(step.w), product.gate = stack_of(step.gate);
  return product;
}

Product routed_product_of(const auto& step) {
  Product product = product_of(step, step.size.T, step.size.used, step.y);
  product.up = stack_of(step.w), product.gate = stack_of(step.gate);
  product.ids = step.ids.template as<const int32_t>();
  product.input_per_set = step.x.count == step.size.T * step.size.K;
  return product;
}

Fp8Activations fp8_activations_of(const auto& step) {
  const auto is_fp8 = [](const Blocks& w) { return !w || block_size(w.type).bytes == 1; };
  require(is_fp8(step.w) && is_fp8(step.gate), "the weights must be FP8");
  const bool rounded = step.x.type == Element::kF8E4M3, per_token = step.x_scale.count > 1;
  require(step.x_scale || !rounded, "FP8 activations need a scale");
  require(!step.x_scale || !step.gain, "activations with a given scale cannot be normalized");
  require(!per_token || step.x_scale.count * step.size.K == step.x.count,
          "x_scale must be per tensor or per token");
  return {step.x_scale.template as<const float>(), per_token, rounded};
}

// The same jobs, on the results of `hidden`.
Product down_after(const Product& hidden, const Blocks& weights, const Array& out) {
  Product down = hidden;
  down.up = stack_of(weights), down.gate = {}, down.activation = Activation::kNone, down.norm = {};
  down.x = {hidden.out.data, hidden.out.type}, down.out = out.output();
  down.input_per_set = false;
  return down;
}

}  // namespace

Product problem_of(const MulMatStep& step) {
  Product product = batched_product_of(step);
  product.residual = {step.residual.input(), step.factor};
  return product;
}

Product problem_of(const MulMatIdStep& step) { return routed_product_of(step); }

Fp8Product problem_of(const Fp8MatmulStep& step) {
  return {batched_product_of(step), fp8_activations_of(step)};
}

Fp8Product problem_of(const Fp8MatmulIdStep& step) {
  return {routed_product_of(step), fp8_activations_of(step)};
}

ExpertBlock problem_of(const MoeStep& step) {
  Product hidden = product_of(step, step.size.T, step.size.used, step.hidden);
  hidden.ids = step.ids.as<const int32_t>();
  hidden.input_per_set = true;
  require(step.size.hidden_room ==
              round_up<int64_t>(step.size.F, step.tensor_cores ? kHiddenRoomColumns : 1),
          "hidden must have room for down's columns");
  require(!step.tensor_cores ||
              (step.hidden.type == Element::kBF16 && step.outputs.type == Element::kBF16),
          "the tensor cores' scratch must be bfloat16");
  if (step.gate_up) {
    require(step.size.twice_F == 2 * step.size.F, "gate_up must have two rows for each of down's");
    const Stack both = stack_of(step.gate_up);
    hidden.gate = half_of(both, 0), hidden.up = half_of(both, 1);
  } else {
    require(bool(step.up), "moe needs up or gate_up");
    hidden.up = stack_of(step.up), hidden.gate = stack_of(step.gate);
  }
  if (!step.gate && !step.gate_up) {
    hidden.activation = step.squared ? Activation::kTimesItself : Activation::kPlain;
  }

  ExpertBlock block{.hidden = hidden,
                    .down = down_after(hidden, step.down, step.outputs),
                    .weights = step.weights.input(),
                    .shared_result = step.shared_result.input(),
                    .shared_weight = step.shared_weight.input(),
                    .shared_sigmoid = step.shared_sigmoid,
                    .residual = {step.residual.input(), step.factor},
                    .out = step.y.output(),
                    .tokens = uint32_t(step.size.T)};
  if (!step.shared_up) return block;
  require(step.shared_down && step.shared_hidden && step.shared_outputs &&
              bool(step.shared_gate) == (hidden.activation == Activation::kNone),
          "the shared expert must have the same matrices as the others");
  Product& shared = block.shared_hidden = product_of(step, 1, step.size.T, step.shared_hidden);
  shared.up = stack_of(step.shared_up), shared.gate = stack_of(step.shared_gate);
  shared.activation = hidden.activation;
  block.shared_down = down_after(shared, step.shared_down, step.shared_outputs);
  block.shared_result = step.shared_outputs.input();
  return block;
}

}  // namespace jaxggml
