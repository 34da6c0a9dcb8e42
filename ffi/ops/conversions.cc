#include "ops/conversions.h"

#include "formats/format.h"
#include "ops/blocks.h"

namespace jaxggml {
namespace {

Decoding decoding_of(const Blocks& w, const Array& ids, const Array& y) {
  require(block_size(w.type).values > 1, "only block formats are decoded here");
  return {stack_of(w), ids.as<const int32_t>(), y.count / w.columns, y.output()};
}

}  // namespace

Decoding problem_of(const DequantizeStep& step) { return decoding_of(step.w, {}, step.y); }
Decoding problem_of(const GetRowsStep& step) { return decoding_of(step.w, step.ids, step.y); }

Encoding encoding_of(const Array& x, const Blocks& table, const Array& scale, const Array& out) {
  require(block_size(table.type).encodable, "this type has no encoder");
  const int32_t rows = narrow(x.count / table.columns);
  const int32_t pieces = narrow(ceil_div<int64_t>(table.columns, kRunValues));
  narrow(int64_t{rows} * pieces), narrow(table.matrices * table.rows);
  return {.x = x.input(),
          .out = out.as<uint8_t>(),
          .type = table.type,
          .count = uint32_t(rows),
          .columns = table.columns,
          .row_bytes = table.row_bytes,
          .pieces = pieces,
          .scale = scale_of(scale, table),
          .matrix_rows = table.rows};
}

Encoding problem_of(const QuantizeStep& step) {
  return encoding_of(step.x, step.blocks, step.scale, step.blocks.data);
}

Encoding problem_of(const SetRowsStep& step) {
  Encoding encoding = encoding_of(step.rows, step.w, step.w.scale, step.written);
  encoding.ids = step.ids.as<const int32_t>();
  encoding.lists = step.ids.count / step.size.writes;
  require(encoding.lists == 1 || encoding.lists == step.size.outer,
          "there must be one list of ids, or one for each table");
  encoding.capacity = step.size.entries;
  encoding.writes = step.size.writes.count;
  encoding.inner = step.size.inner.count;
  return encoding;
}

Search search_of(int64_t type, InputFloats x, int64_t values, int64_t columns, void* out,
                 int64_t bytes) {
  const BlockSize block = block_size(type);
  require(values > 0, "operands must not be empty");
  require(columns % block.values == 0, "x must hold whole blocks");
  require(bytes == values / block.values * block.bytes,
          "the result's shape does not fit the operands");
  return {x, nullptr, static_cast<uint8_t*>(out), int32_t(type), values / columns, columns};
}

void weigh(Search& search, const float* importance, int64_t values, int64_t columns) {
  require(values > 0 && columns == search.columns && search.rows % (values / columns) == 0,
          "the importance's shape does not fit x");
  search.importance = importance;
  search.matrix_rows = search.rows / (values / columns);
}

Search problem_of(const SearchStep& step) {
  const Array &out = step.blocks.data, &importance = step.importance;
  Search search =
      search_of(step.blocks.type, step.x.input(), step.x.count, step.size.K, out.data, out.bytes());
  if (importance) weigh(search, importance.as<const float>(), importance.count, step.size.K);
  return search;
}

}  // namespace jaxggml
