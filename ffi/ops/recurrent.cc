#include "ops/recurrent.h"

#include "ops/blocks.h"

namespace jaxggml {
namespace {

Recurrence recurrence_of(const auto& step) {
  const TokenLayout layout = layout_of(step, step.lengths);
  require(step.slots || step.size.states == layout.sequences, "each sequence needs a state");
  return {layout, step.slots.template as<const int32_t>(), uint32_t(narrow(step.size.states))};
}

}  // namespace

Convolution problem_of(const SsmConvStep& step) {
  const auto& size = step.size;
  require(size.history == size.taps - 1, "the state must hold a token for each tap but the last");
  return {recurrence_of(step),
          step.x.input(),
          step.weight.input(),
          step.bias.input(),
          step.new_state.output(),
          step.y.output(),
          uint32_t(narrow(size.channels)),
          uint32_t(narrow(size.taps)),
          step.silu};
}

DeltaNet problem_of(const GatedDeltaNetStep& step) {
  const auto& size = step.size;
  const int64_t values = narrow(size.heads * size.Dv);
  const int64_t keys = narrow(step.qkv ? (size.channels - values) / 2 : size.key_heads * size.Dk);
  const int64_t key_heads = keys / size.Dk;
  const Recurrence recurrence = recurrence_of(step);
  narrow(recurrence.layout.sequences * values), narrow(size.Dk * size.Dv);
  require(step.qkv ? size.channels == 2 * key_heads * size.Dk + values : step.q && step.k && step.v,
          "there must be q, k and v, or qkv with the columns of all three");
  require(key_heads > 0 && size.heads % key_heads == 0,
          "the key heads must divide the value heads");

  const auto heads_of = [&](const Array& own, int64_t first, int64_t columns, Norm norm) {
    const int64_t pitch = step.qkv ? size.channels.count : own.count / (size.rows * size.T);
    return TokenHeads{step.qkv ? step.qkv.input().from(first) : own.input(),
                      uint32_t(narrow(pitch)), uint32_t(columns), norm};
  };
  return {recurrence,
          heads_of(step.q, 0, size.Dk, {step.q_gain.input(), step.q_epsilon}),
          heads_of(step.k, keys, size.Dk, {step.k_gain.input(), step.k_epsilon}),
          heads_of(step.v, 2 * keys, size.Dv, {}),
          step.g.input(),
          step.beta.input(),
          step.g_gain.input(),
          step.beta_is_logit,
          step.new_state.as<float>(),
          step.out.output(),
          uint32_t(size.heads),
          uint32_t(key_heads),
          uint32_t(size.heads / key_heads),
          step.tiled_heads,
          step.exact,
          step.scale};
}

}  // namespace jaxggml
