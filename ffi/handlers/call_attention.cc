#include "handlers/buffers.h"

namespace jaxggml {
namespace {

LogitStrides strides_of(const ffi::AnyBuffer& buffer, const AttentionSize& size) {
  const int64_t whole[] = {size.sequences, size.heads, size.tokens, size.capacity};
  const auto shape = buffer.dimensions();
  require(shape.size() == 4, "a mask or a bias must have four axes");
  int64_t strides[4], stride = 1;
  for (int axis = 3; axis >= 0; stride *= shape[axis--]) {
    require(shape[axis] == 1 || shape[axis] == whole[axis], "a mask or a bias does not broadcast");
    strides[axis] = shape[axis] == 1 ? 0 : stride;
  }
  return {strides[0], strides[1], strides[2], uint32_t(shape[3] - 1)};
}

AttentionSize size_of(const ffi::AnyBuffer& q, const Stack& k, const Stack& v) {
  const auto shape = q.dimensions();
  require(shape.size() == 4, "q must have four axes");
  require(k.data && v.data && is_cache_type(k.type) && is_cache_type(v.type),
          "the keys or the values have a type that no cache has");
  const uint32_t sequences = narrow(shape[0]), tokens = narrow(shape[1]), heads = narrow(shape[2]);
  require(k.count == v.count && k.rows == v.rows && k.count % sequences == 0 &&
              heads % k.rows == 0 && k.columns == shape[3],
          "the shapes of q, k and v do not fit each other");
  narrow(q.element_count() / k.columns);
  const AttentionSize size{
      sequences,          tokens, k.count / sequences, heads, uint32_t(k.rows), uint32_t(k.columns),
      uint32_t(v.columns)};
  require(size.key_columns <= kMostKeyColumns && size.value_columns <= kMostValueColumns,
          "the heads are too large");
  require(std::max(size.capacity, size.tokens) <= kMostPositions, "the sequences are too long");
  return size;
}

}  // namespace

Attention Call::flash_attn() {
  const ffi::AnyBuffer q = next_operand();
  const Stack k = next_stack("k_type", "k_parts"), v = next_stack("v_type", "v_parts");
  Attention a{size_of(q, k, v), input(q), k, v};
  a.out = output(result(0), {a.sequences, a.tokens, a.heads, a.value_columns});
  if (results_.size() > 2) {
    const OutputFloats residual = output(result(2), {a.sequences, a.tokens, a.heads});
    require(residual.type == FloatType::kF32, "the residual must be float32");
    a.logsumexp = static_cast<float*>(residual.data);
  }

  a.q_offsets.constant = attribute<int64_t>("q_offset");
  a.q_lengths.constant = a.tokens;
  a.kv_lengths.constant = a.capacity;
  Presence next_is_present(attribute<int64_t>("present"));
  for (PerSequence* numbers : {&a.q_offsets, &a.q_lengths, &a.kv_lengths}) {
    if (next_is_present()) *numbers = per_sequence(next_operand(), a.sequences);
  }
  if (next_is_present()) {
    const ffi::AnyBuffer mask = next_operand();
    require(mask.element_type() == ffi::PRED, "a mask must be boolean");
    a.mask = static_cast<const uint8_t*>(mask.untyped_data());
    a.mask_strides = strides_of(mask, a);
  }
  if (next_is_present()) {
    const ffi::AnyBuffer bias = next_operand();
    a.bias = input(bias);
    a.bias_strides = strides_of(bias, a);
  }
  if (next_is_present()) a.sinks = shaped_input(next_operand(), {a.heads});

  constexpr int64_t kAnyDistance = int64_t{1} << 32;
  a.reach_back = std::clamp<int64_t>(attribute<int64_t>("reach_back"), 0, kAnyDistance);
  a.reach_ahead = std::clamp<int64_t>(attribute<int64_t>("reach_ahead"), 0, kAnyDistance);
  const auto max_bias = attribute<float>("max_bias");
  a.slopes = {max_bias, a.heads};
  a.distance_bias = max_bias > 0 && !a.bias.data;
  a.scale = attribute<float>("scale");
  a.softcap = attribute<float>("softcap");
  a.per_softcap = std::min(1 / a.softcap, std::numeric_limits<float>::max());
  a.exact = attribute<int64_t>("exact");
  a.hadamard = attribute<int64_t>("hadamard");
  require(!a.hadamard || a.value_columns % kValueHadamardWidth == 0,
          "transformed values must fill whole blocks");
  return a;
}

}  // namespace jaxggml
