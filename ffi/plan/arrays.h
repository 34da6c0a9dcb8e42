// What the generated step structs are made of; see jaxggml/_core/plan/interface.py.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "core/numeric.h"

namespace jaxggml {

namespace cpu {
struct Context;
}
namespace cuda {
struct Context;
}

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// For the sizes that kernels count in 32 bits.
inline int32_t narrow(int64_t size) {
  require(size <= INT32_MAX, "an axis is longer than 2^31 - 1");
  return size;
}

using Words = std::span<const int64_t>;

// In the order of ELEMENT_TYPES in jaxggml/_core/plan/encoding.py.
enum class Element : uint8_t { kBool, kUint8, kInt32, kF32, kF16, kBF16, kF8E4M3, kCount };

constexpr int bytes_of(Element type) {
  if (type == Element::kInt32 || type == Element::kF32) return 4;
  return type == Element::kF16 || type == Element::kBF16 ? 2 : 1;
}

// What a declaration allows an array to hold; see jaxggml/_core/fields.py.
enum class Kind { kFloats, kFloatsOrFp8, kFloat32, kInt32, kBool, kBlocks, kScale, kAny };

enum Flags { kOptional = 1, kActivation = 2 };

// The size that goes with a label. For a variadic label, it is the product of its axes.
struct Size {
  int64_t count = 1;
  Words axes;
  bool is_known = false;

  operator int64_t() const { return count; }
};

struct Axis {
  Size* size;  // Null for an axis of size 1.
  bool variadic, broadcasts;
};

// An operand or a result. An optional one that is absent has no data, and converts to false.
struct Array {
  void* data = nullptr;  // Set anew for each call, from `buffer` and `offset`.
  Words shape;
  int64_t count = 0;
  Element type = Element::kF32;
  int32_t buffer = -1;  // Numbered through the call's operands, then its results.
  int64_t offset = 0;

  explicit operator bool() const { return count > 0; }
  int64_t bytes() const { return count * bytes_of(type); }

  template <class T>
  T* as() const {
    return static_cast<T*>(data);
  }

  FloatType float_type() const {
    if (type == Element::kF16) return FloatType::kF16;
    return type == Element::kBF16 ? FloatType::kBF16 : FloatType::kF32;
  }
  InputFloats input() const { return {data, float_type()}; }
  OutputFloats output() const { return {data, float_type()}; }
};

// Matrices in the format whose ggml id is `type`. The last axis of `data` holds a row's blocks.
struct Blocks {
  Array data, scale, bias;
  int32_t type = 0;
  int64_t matrices = 0, rows = 0, columns = 0, row_bytes = 0;

  explicit operator bool() const { return bool(data); }
};

}  // namespace jaxggml
