// Checked views of XLA's buffers. A buffer that does not fit throws std::invalid_argument.
#pragma once

#include <algorithm>
#include <limits>

#include "formats/list.h"
#include "handlers/call.h"

namespace jaxggml {

using Shape = std::initializer_list<int64_t>;

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

inline bool has_shape(const ffi::AnyBuffer& buffer, Shape shape) {
  const auto dimensions = buffer.dimensions();
  return std::equal(dimensions.begin(), dimensions.end(), shape.begin(), shape.end());
}

inline int32_t narrow(int64_t size) {
  require(size > 0, "operands must not be empty");
  require(size <= std::numeric_limits<int32_t>::max(), "an axis is longer than 2^31 - 1");
  return size;
}

inline FloatType float_type(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32:
      return FloatType::kF32;
    case ffi::F16:
      return FloatType::kF16;
    case ffi::BF16:
      return FloatType::kBF16;
    default:
      throw std::invalid_argument("floats must be float32, float16 or bfloat16");
  }
}

inline InputFloats input(const ffi::AnyBuffer& buffer) {
  return {buffer.untyped_data(), float_type(buffer)};
}

inline InputFloats shaped_input(const ffi::AnyBuffer& buffer, Shape shape) {
  require(has_shape(buffer, shape), "an operand's shape does not fit the others");
  return input(buffer);
}

inline OutputFloats output(const ffi::AnyBuffer& buffer, Shape shape) {
  require(has_shape(buffer, shape), "the result's shape does not fit the operands");
  return {buffer.untyped_data(), float_type(buffer)};
}

inline const int32_t* ids_of(const ffi::AnyBuffer& buffer, size_t rank) {
  require(buffer.element_type() == ffi::S32, "ids must be int32");
  require(buffer.dimensions().size() == rank, "ids have the wrong rank");
  return static_cast<const int32_t*>(buffer.untyped_data());
}

struct BlockSize {
  int values, bytes;
  bool encodable;
};

inline BlockSize block_size(int64_t type) {
  BlockSize size{};
  const auto read = [&]<class F>(F) { size = {F::kValues, F::kBytes, Encodable<F>}; };
  require(visit_format(type, read), "the weights' type is not in this build");
  return size;
}

}  // namespace jaxggml
