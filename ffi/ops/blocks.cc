#include "ops/blocks.h"

#include "formats/list.h"

namespace jaxggml {

BlockSize block_size(int64_t type) {
  BlockSize size{};
  const auto read = [&]<class F>(F) { size = {F::kValues, F::kBytes, Encodable<F>}; };
  require(visit_format(type, read), "the weights' type is not in this build");
  return size;
}

Scale scale_of(const Array& scale, const Blocks& blocks) {
  if (!scale) return {};
  const size_t rank = scale.shape.size();
  const int64_t rows = rank > 1 ? scale.shape[rank - 2] : 1,
                columns = rank ? scale.shape.back() : 1;
  const auto has = [&](int64_t own_rows, int64_t own_columns) {
    return rows == own_rows && columns == own_columns &&
           scale.count == blocks.matrices * rows * columns;
  };
  const auto* data = scale.as<const float>();
  if (has(1, 1)) return {data, 1, 1, 31};
  if (has(blocks.rows, 1)) return {data, narrow(rows), 1, 0};
  const auto tiles = [](int64_t size) { return ((size - 1) >> kScaleTileLog2) + 1; };
  require(block_size(blocks.type).values == 1 && has(tiles(blocks.rows), tiles(blocks.columns)),
          "a scale must be per matrix, per row or, for FP8, per tile");
  return {data, narrow(rows), narrow(columns), kScaleTileLog2};
}

Stack stack_of(const Blocks& blocks) {
  if (!blocks) return {};
  return {.data = blocks.data.as<const uint8_t>(),
          .type = blocks.type,
          .count = narrow(blocks.matrices),
          .rows = narrow(blocks.rows),
          .columns = narrow(blocks.columns),
          .row_bytes = narrow(blocks.row_bytes),
          .pitch_rows = narrow(blocks.rows),
          .scale = scale_of(blocks.scale, blocks),
          .bias = blocks.bias.input()};
}

}  // namespace jaxggml
