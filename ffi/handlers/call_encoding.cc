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
