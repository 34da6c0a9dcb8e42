// Checked views of XLA's buffers. A buffer that does not fit throws std::invalid_argument.
#pragma once

#include <algorithm>
#include <limits>
#include <utility>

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

inline PerSequence per_sequence(const ffi::AnyBuffer& buffer, int64_t sequences) {
  require(buffer.element_type() == ffi::S32, "offsets and lengths must be int32");
  const bool shared = has_shape(buffer, {1});
  require(shared || has_shape(buffer, {sequences}), "offsets and lengths are one per sequence");
  return {static_cast<const int32_t*>(buffer.untyped_data()), !shared};
}

// Tells of one optional operand after another whether it is there.
class Presence {
 public:
  explicit Presence(int64_t bits) : bits_(bits) {}
  bool operator()() { return std::exchange(bits_, bits_ >> 1) & 1; }

 private:
  int64_t bits_;
};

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

// Of `count` matrices in the format `type`.
inline Scale scale_of(const ffi::AnyBuffer& buffer, int64_t type, int64_t count, int32_t rows,
                      int64_t columns) {
  require(buffer.element_type() == ffi::F32, "a scale must be float32");
  const auto* data = static_cast<const float*>(buffer.untyped_data());
  if (has_shape(buffer, {count, 1, 1})) return {data, 1, 1, 31};
  if (has_shape(buffer, {count, rows, 1})) return {data, rows, 1, 0};
  const auto tiles = [](int64_t size) { return narrow(((size - 1) >> kScaleTileLog2) + 1); };
  require(block_size(type).values == 1 && has_shape(buffer, {count, tiles(rows), tiles(columns)}),
          "a scale must be per matrix, per row or, for FP8, per tile");
  return {data, tiles(rows), tiles(columns), kScaleTileLog2};
}

// For `values` values in rows of `columns`, and a result of `bytes` bytes.
Search search_of(int64_t type, InputFloats x, int64_t values, int64_t columns, void* out,
                 int64_t bytes);
// Gives each row of `importance` to an equal share of the search's rows.
void weigh(Search& search, const float* importance, int64_t values, int64_t columns);

}  // namespace jaxggml
