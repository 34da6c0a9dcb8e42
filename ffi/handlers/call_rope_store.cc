#include "handlers/buffers.h"

namespace jaxggml {
namespace {

const float* float32_of(const ffi::AnyBuffer& buffer, Shape shape) {
  const InputFloats floats = shaped_input(buffer, shape);
  require(floats.type == FloatType::kF32, "angles and gains must be float32");
  return static_cast<const float*>(floats.data);
}

}  // namespace

RopeStore Call::rope_store() {
  const ffi::AnyBuffer caches[] = {next_operand(), next_operand()};
  const ffi::AnyBuffer q = next_operand(), k = next_operand(), v = next_operand();
  const ffi::AnyBuffer cos = next_operand(), sin = next_operand();
  for (const ffi::AnyBuffer& buffer : {caches[0], caches[1], q, k, v}) {
    require(buffer.dimensions().size() == 4, "heads and caches must have four axes");
  }
  const int64_t sequences = narrow(q.dimensions()[0]), tokens = narrow(q.dimensions()[1]);
  const int64_t heads = narrow(q.dimensions()[2]), columns = narrow(q.dimensions()[3]);
  const int64_t kv_heads = narrow(k.dimensions()[2]), value_columns = v.dimensions()[3];
  require(has_shape(k, {sequences, tokens, kv_heads, columns}) &&
              has_shape(v, {sequences, tokens, kv_heads, value_columns}),
          "the shapes of q, k and v do not fit each other");
  require(std::max(columns, value_columns) <= kMostRopeColumns, "the heads are too large");

  RopeStore problem;
  problem.queries_out = output(result(2), {sequences, tokens, heads, columns});
  problem.tokens = tokens;
  problem.token_heads = narrow(heads + 2 * kv_heads);
  problem.count = narrow(sequences * tokens * problem.token_heads.count);
  problem.interleaved = attribute<int64_t>("interleaved");
  problem.offsets = per_sequence(next_operand(), sequences);
  problem.lengths = per_sequence(next_operand(), sequences);

  require(cos.dimensions().size() == 3, "angles must have three axes");
  const uint32_t pairs = narrow(cos.dimensions()[2]);
  require(pairs <= columns / 2, "there are more angles than pairs");
  problem.angles_per_sequence = cos.dimensions()[0] > 1;
  const Shape angles = {problem.angles_per_sequence ? sequences : 1, tokens, pairs};
  problem.cos = float32_of(cos, angles), problem.sin = float32_of(sin, angles);

  Presence next_is_present(attribute<int64_t>("present"));
  problem.heads[RopeStore::kQueries] = {
      {.x = input(q), .columns = columns}, {}, uint32_t(heads), pairs};
  for (int i = 0; i < 2; ++i) {
    const ffi::AnyBuffer cache = result_updating(i, caches[i]);
    const auto shape = cache.dimensions();
    require(shape.size() == 4 && shape[0] == sequences && shape[2] == kv_heads,
            "a cache's shape does not fit the heads");
    const auto type = attribute<int64_t>(i ? "v_type" : "k_type");
    Heads& own = problem.heads[RopeStore::kKeys + i];
    own = {encoding_of(i ? v : k, cache, type, next_is_present()),
           {},
           uint32_t(kv_heads),
           i ? 0 : pairs};
    own.rows.capacity = shape[1];
  }
  for (const int kind : {RopeStore::kQueries, RopeStore::kKeys}) {
    if (!next_is_present()) continue;
    problem.heads[kind].norm = {{float32_of(next_operand(), {columns})},
                                attribute<float>("epsilon")};
  }
  for (const int kind : {RopeStore::kQueries, RopeStore::kKeys, RopeStore::kValues}) {
    Heads& own = problem.heads[kind];
    own.hadamard_width =
        narrow(attribute<int64_t>(kind == RopeStore::kValues ? "v_hadamard" : "k_hadamard"));
    require(std::has_single_bit(own.hadamard_width) && own.rows.columns % own.hadamard_width == 0,
            "a Hadamard matrix must have a width that is a power of two and divides the head");
    own.hadamard_factor = 1 / std::sqrt(float(own.hadamard_width));
  }
  return problem;
}

}  // namespace jaxggml
