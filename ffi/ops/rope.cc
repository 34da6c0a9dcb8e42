#include "ops/rope.h"

#include "ops/blocks.h"
#include "ops/conversions.h"

namespace jaxggml {
namespace {

Heads with_hadamard(Heads heads, int64_t width) {
  require(width > 0 && std::has_single_bit(uint64_t(width)) && heads.rows.columns % width == 0,
          "a Hadamard matrix must have a width that is a power of two and divides the head");
  heads.hadamard_width = width;
  heads.hadamard_factor = 1 / std::sqrt(float(width));
  return heads;
}

Rotation rotation_of(const auto& step) {
  const int64_t pairs = step.size.pairs, columns = narrow(step.size.D);
  require(step.start >= 0 && step.start <= columns && step.start + 2 * pairs <= columns,
          "there are more angles than pairs");
  require(step.cos.count == step.sin.count, "cos and sin must have the same shape");
  return {step.cos.template as<const float>(),
          step.sin.template as<const float>(),
          uint32_t(narrow(step.cos.count / pairs)),
          uint32_t(pairs),
          uint32_t(step.start),
          step.interleaved};
}

}  // namespace

Rope problem_of(const RopeStep& step) {
  const auto& size = step.size;
  narrow(size.B * size.T), narrow(size.heads * size.D);
  return {step.x.input(),       step.y.output(), rotation_of(step), uint32_t(size.B * size.T),
          uint32_t(size.heads), uint32_t(size.D)};
}

RopeStore problem_of(const RopeStoreStep& step) {
  const auto& size = step.size;
  require(bool(step.v) == bool(step.values) && bool(step.v) == bool(step.new_values),
          "v and its cache go together");
  const int32_t token_heads = narrow(size.heads + (step.v ? 2 : 1) * size.kv_heads);
  const Rotation rotation = rotation_of(step);
  RopeStore problem{.queries_out = step.new_q.output(),
                    .layout = layout_of(step, step.lengths),
                    .offsets = per_sequence(step.offset),
                    .token_heads = token_heads,
                    .count = uint32_t(narrow(size.rows * size.T * token_heads))};
  const auto written = [&](const Array& x, const Blocks& cache, const Array& out) -> Heads {
    return {.rows = encoding_of(x, cache, cache.scale, out),
            .pages = pages_of(step.page_table, cache, problem.layout.sequences),
            .count = uint32_t(size.kv_heads)};
  };

  auto& [queries, keys, values] = problem.heads;
  queries = {.rows = {.x = step.q.input(), .columns = size.D}, .count = uint32_t(size.heads)};
  keys = written(step.k, step.keys, step.new_keys);
  queries.norm = {step.q_norm.input(), step.epsilon},
  keys.norm = {step.k_norm.input(), step.epsilon};
  for (Heads* heads : {&queries, &keys}) {
    heads->rotation = rotation;
    *heads = with_hadamard(*heads, step.k_hadamard);
  }
  if (step.v)
    values = with_hadamard(written(step.v, step.values, step.new_values), step.v_hadamard);
  values.norm = {step.v_norm.input(), step.epsilon};
  return problem;
}

}  // namespace jaxggml
