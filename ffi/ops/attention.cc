#include "ops/attention.h"

#include <limits>

#include "ops/blocks.h"
#include "ops/conversions.h"

namespace jaxggml {
namespace {

LogitStrides strides_of(const Array& term) {
  if (!term) return {};
  int64_t strides[4], stride = 1;
  for (int axis = 3; axis >= 0; stride *= term.shape[axis--]) {
    strides[axis] = term.shape[axis] == 1 ? 0 : stride;
  }
  return {strides[0], strides[1], strides[2], uint32_t(term.shape[3] - 1)};
}

Heads with_hadamard(Heads heads, int64_t width) {
  require(width > 0 && std::has_single_bit(uint64_t(width)) && heads.rows.columns % width == 0,
          "a Hadamard matrix must have a width that is a power of two and divides the head");
  heads.hadamard_width = width;
  heads.hadamard_factor = 1 / std::sqrt(float(width));
  return heads;
}

}  // namespace

AttentionSize size_of(const FlashAttnStep& step) {
  const auto& size = step.size;
  require(is_cache_type(step.k.type) && is_cache_type(step.v.type),
          "the keys or the values have a type that no cache has");
  require(size.heads % size.kv_heads == 0, "the cache's heads must divide the query heads");
  require(size.D <= kMostKeyColumns && size.Dv <= kMostValueColumns, "the heads are too large");
  require(size.S <= kMostPositions && size.T <= kMostPositions, "the sequences are too long");
  narrow(size.B * size.T * size.heads), narrow(size.B * size.S);
  return {uint32_t(size.B),        uint32_t(size.T), uint32_t(size.S), uint32_t(size.heads),
          uint32_t(size.kv_heads), uint32_t(size.D), uint32_t(size.Dv)};
}

Attention problem_of(const FlashAttnStep& step) {
  Attention a{size_of(step), step.q.input(), stack_of(step.k), stack_of(step.v)};
  a.out = step.out.output();
  a.logsumexp = step.logsumexp.as<float>();
  a.q_offsets = per_sequence(step.q_offsets, step.q_offset);
  a.q_lengths = per_sequence(step.q_lengths, a.tokens);
  a.kv_lengths = per_sequence(step.kv_lengths, a.capacity);
  a.mask = step.mask.as<const uint8_t>(), a.mask_strides = strides_of(step.mask);
  a.bias = step.bias.input(), a.bias_strides = strides_of(step.bias);
  a.sinks = step.sinks.input(), a.sink_stride = step.sinks.count > a.heads ? a.heads : 0;

  constexpr int64_t kAnyDistance = int64_t{1} << 32;
  a.reach_back = std::clamp<int64_t>(step.reach_back, 0, kAnyDistance);
  a.reach_ahead = std::clamp<int64_t>(step.reach_ahead, 0, kAnyDistance);
  a.slopes = {step.max_bias, a.heads};
  a.distance_bias = step.max_bias > 0 && !step.bias;
  a.scale = step.scale;
  a.softcap = step.softcap;
  a.per_softcap = std::min(1 / a.softcap, std::numeric_limits<float>::max());
  a.exact = step.exact;
  a.hadamard = step.hadamard_width > 1;
  require(!a.hadamard || a.value_columns % kValueHadamardWidth == 0,
          "transformed values must fill whole blocks");
  return a;
}

RopeStore problem_of(const RopeStoreStep& step) {
  const auto& size = step.size;
  require(size.pairs <= size.D / 2, "there are more angles than pairs");
  require(step.cos.count == step.sin.count, "cos and sin must have the same shape");
  const uint32_t heads = narrow(size.heads), kv_heads = narrow(size.kv_heads), pairs = size.pairs;

  const Encoding queries{.x = step.q.input(), .columns = size.D};
  Encoding keys = encoding_of(step.k, step.keys, step.keys.scale, step.new_keys);
  Encoding values = encoding_of(step.v, step.values, step.values.scale, step.new_values);
  keys.capacity = size.key_positions, values.capacity = size.value_positions;
  const Norm q_norm{step.q_norm.input(), step.epsilon}, k_norm{step.k_norm.input(), step.epsilon};
  const int32_t token_heads = narrow(size.heads + 2 * size.kv_heads);
  return {.heads = {with_hadamard({queries, q_norm, heads, pairs}, step.k_hadamard),
                    with_hadamard({keys, k_norm, kv_heads, pairs}, step.k_hadamard),
                    with_hadamard({values, {}, kv_heads, 0}, step.v_hadamard)},
          .queries_out = step.new_q.output(),
          .cos = step.cos.as<const float>(),
          .sin = step.sin.as<const float>(),
          .angles_per_sequence = step.cos.shape[0] > 1,
          .interleaved = step.interleaved,
          .offsets = per_sequence(step.offset),
          .lengths = per_sequence(step.lengths),
          .tokens = narrow(size.T),
          .token_heads = token_heads,
          .count = uint32_t(narrow(size.B * size.T * token_heads))};
}

}  // namespace jaxggml
