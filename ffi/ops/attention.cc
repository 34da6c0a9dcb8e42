#include "ops/attention.h"

#include <limits>

#include "ops/blocks.h"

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

AttentionSize checked_size(const auto& step) {
  const auto& size = step.size;
  const bool ragged = bool(step.query_starts), latent = !step.v;
  const int64_t sequences = layout_of(step, step.q_lengths).sequences;
  const int64_t capacity = step.page_table ? size.P * size.page : size.page;
  const int64_t value_columns = size.value_size;
  require(!size.S.is_known || size.S == capacity, "a mask or a bias must cover all positions");
  require(is_cache_type(step.k.type) && (latent || is_cache_type(step.v.type)),
          "the keys or the values have a type that no cache has");
  require(size.heads % size.kv_heads == 0, "the cache's heads must divide the query heads");
  require(size.D <= kMostKeyColumns && value_columns <= kMostValueColumns,
          "the heads are too large");
  require(value_columns > 0 && (!latent || value_columns <= size.D),
          "the keys do not have so many values");
  require(capacity <= kMostPositions && size.T <= kMostPositions, "the sequences are too long");
  narrow(size.rows * size.T * size.heads), narrow(sequences * capacity);
  return {uint32_t(sequences),
          uint32_t(size.T),
          uint32_t(capacity),
          uint32_t(size.heads),
          uint32_t(size.kv_heads),
          uint32_t(size.D),
          uint32_t(value_columns),
          ragged,
          latent};
}

Attention attention_of(const auto& step) {
  Attention a{size_of(step), step.q.input(), stack_of(step.k), stack_of(step.v ? step.v : step.k)};
  a.pages = pages_of(step.page_table, step.k, a.sequences);
  a.layout = layout_of(step, step.q_lengths);
  a.out = step.out.output();
  a.logsumexp = step.logsumexp.template as<float>();
  a.q_offsets = per_sequence(step.q_offsets, step.q_offset);
  a.kv_lengths = per_sequence(step.kv_lengths, a.capacity);
  a.mask = step.mask.template as<const uint8_t>(), a.mask_strides = strides_of(step.mask);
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

}  // namespace

AttentionSize size_of(const FlashAttnStep& step) { return checked_size(step); }
AttentionSize size_of(const FlashAttnBackwardStep& step) { return checked_size(step); }
Attention problem_of(const FlashAttnStep& step) { return attention_of(step); }
Attention problem_of(const FlashAttnBackwardStep& step) { return attention_of(step); }

}  // namespace jaxggml
