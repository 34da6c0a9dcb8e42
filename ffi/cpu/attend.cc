#include "cpu/attend.h"

#include <vector>

namespace jaxggml::cpu {
namespace {

void read_row(const Stack& stack, const Kernels& kernels, int64_t cell, uint32_t head, float* row) {
  kernels.of_format(stack.type).decode(stack.row(cell, head), stack.columns, row);
  if (!stack.scale.data) return;
  const float* factors = stack.scale.at(cell, head);
  for (int i = 0; i < stack.columns; ++i) {
    row[i] *= factors[stack.scale.columns > 1 ? i >> kScaleTileLog2 : 0];
  }
}

void attend_one(const Attention& a, const Kernels& kernels, Query query) {
  const Extent extent = a.seen_by(query.sequence, query.token, query.token);
  const LogitRule rule(a, query);
  float row[kMostKeyColumns], sums[kMostValueColumns] = {};
  Softmax softmax;
  for (int32_t position = extent.first; position < extent.end; ++position) {
    const int64_t cell = int64_t{query.sequence} * a.capacity + position;
    read_row(a.k, kernels, cell, query.head / a.group(), row);
    float product = 0;
    for (uint32_t i = 0; i < a.key_columns; ++i) {
      product += row[i] * a.q[a.row_of(query) * a.key_columns + i];
    }
    const float logit = rule(a, product * a.scale, position);
    if (logit == -INFINITY) continue;
    const float peak = fmaxf(softmax.peak, logit);
    const float kept = expf(softmax.peak - peak), weight = expf(logit - peak);
    softmax = {peak, softmax.sum * kept + weight};
    read_row(a.v, kernels, cell, query.head / a.group(), row);
    for (uint32_t i = 0; i < a.value_columns; ++i) sums[i] = sums[i] * kept + weight * row[i];
  }
  const float factor = softmax.finish(a, query, true);
  for (uint32_t i = 0; i < a.value_columns; ++i) {
    a.out.store(a.row_of(query) * a.value_columns + i, sums[i] * factor);
  }
}

}  // namespace

void attend(const Attention& a, const Kernels& kernels, const Workers& workers) {
  const int64_t queries = int64_t{a.sequences} * a.tokens * a.heads;
  workers.for_each(queries, int64_t{a.capacity} * a.key_columns, [&](uint32_t row, int) {
    attend_one(a, kernels, {row / a.heads / a.tokens, row / a.heads % a.tokens, row % a.heads});
  });
}

}  // namespace jaxggml::cpu
