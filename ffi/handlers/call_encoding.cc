#include "handlers/buffers.h"

namespace jaxggml {

// If `scaled`, the next operand is the scale of `out`.
Encoding Call::encoding_of(const ffi::AnyBuffer& x, const ffi::AnyBuffer& out, int64_t type,
                           bool scaled) {
  const BlockSize block = block_size(type);
  require(block.encodable, "this type has no encoder");
  const auto shape = out.dimensions();
  require(x.dimensions().size() > 0 && shape.size() > 0 && x.element_count() > 0,
          "operands must not be empty");

  Encoding encoding{.x = input(x), .out = static_cast<uint8_t*>(out.untyped_data())};
  encoding.type = type;
  const int64_t columns = encoding.columns = x.dimensions().back();
  require(columns % block.values == 0, "x must hold whole blocks");
  encoding.row_bytes = columns / block.values * block.bytes;
  require(shape.back() * int64_t(ffi::ByteWidth(out.element_type())) == encoding.row_bytes,
          "the result's shape does not fit the operands");
  encoding.count = narrow(x.element_count() / columns);
  encoding.pieces = narrow(ceil_div<int64_t>(columns, kRunValues));
  narrow(int64_t{encoding.count} * encoding.pieces.count);

  const int32_t targets = narrow(out.size_bytes() / encoding.row_bytes);
  const int32_t rows = shape.size() > 1 ? shape[shape.size() - 2] : 1;
  encoding.matrix_rows = rows;
  if (scaled) encoding.scale = scale_of(next_operand(), type, targets / rows, rows, columns);
  return encoding;
}

Encoding Call::quantize() {
  const ffi::AnyBuffer x = next_operand();
  const Encoding encoding = encoding_of(x, result(0), attribute<int64_t>("type"), has_operand());
  require(int64_t(result(0).size_bytes()) == encoding.count * encoding.row_bytes,
          "the result's shape does not fit the operands");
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

Search Call::search() {
  const auto columns = [](const ffi::AnyBuffer& buffer) {
    require(buffer.dimensions().size() > 0, "operands must have an axis");
    return buffer.dimensions().back();
  };
  const ffi::AnyBuffer x = next_operand(), out = result(0);
  Search search = search_of(attribute<int64_t>("type"), input(x), x.element_count(), columns(x),
                            out.untyped_data(), out.size_bytes());
  if (has_operand()) {
    const ffi::AnyBuffer importance = next_operand();
    require(importance.element_type() == ffi::F32, "an importance must be float32");
    weigh(search, static_cast<const float*>(importance.untyped_data()), importance.element_count(),
          columns(importance));
  }
  return search;
}

Encoding Call::set_rows() {
  const ffi::AnyBuffer w = next_operand(), ids = next_operand(), rows = next_operand();
  Encoding encoding =
      encoding_of(rows, result_updating(0, w), attribute<int64_t>("type"), has_operand());
  encoding.ids = ids_of(ids, 2);
  const auto shape = rows.dimensions();
  require(
      shape.size() == 4 && (has_shape(ids, {1, shape[1]}) || has_shape(ids, {shape[0], shape[1]})),
      "there must be one id for each entry of rows");
  encoding.lists = ids.dimensions()[0];
  encoding.writes = shape[1];
  encoding.inner = shape[2];
  const size_t position_bytes = shape[0] * shape[2] * encoding.row_bytes;
  require(result(0).size_bytes() % position_bytes == 0, "the shape of rows does not fit w");
  encoding.capacity = result(0).size_bytes() / position_bytes;
  return encoding;
}

}  // namespace jaxggml
