// The elementwise step: its parts, and what each instruction means on both processors.
//
// jaxggml/_ops/elementwise/operation.py describes a part and encodes it.
#pragma once

#include <algorithm>

#include "steps/elementwise.h"

namespace jaxggml {

inline constexpr int kPartAxes = int(Most::kAxes);
inline constexpr int kPartLoads = int(Most::kLoads);
inline constexpr int kPartRegisters = kPartLoads + int(Most::kConstants) + int(Most::kInstructions);

// A place in a part's loop.
struct Position {
  uint32_t along[kPartAxes];
};

// An array, as a part steps through it. A register has 32 bits: a float32, an int32, or 0 or 1.
struct alignas(16) Access {
  int32_t strides[kPartAxes];
  void* data;  // At the loop's first position.
  Element type;
  uint8_t bytes;  // Of one element.

  JAXGGML_FN int32_t index(const Position& position) const {
    int32_t index = 0;
    JAXGGML_UNROLL
    for (int i = 0; i < kPartAxes; ++i) index += strides[i] * int32_t(position.along[i]);
    return index;
  }

  JAXGGML_FN const char* address(int32_t index) const {
    return static_cast<const char*>(data) + int64_t{index} * bytes;
  }

  JAXGGML_FN uint32_t bits(int64_t index) const {
    if (bytes_of(type) == 4) return static_cast<const Word*>(data)[index];
    if (bytes_of(type) == 2) return static_cast<const uint16_t*>(data)[index];
    return static_cast<const uint8_t*>(data)[index];
  }

  JAXGGML_FN uint32_t widen(uint32_t bits) const {
    if (type == Element::kF16) return bits_as<uint32_t>(half_to_float(bits));
    return type == Element::kBF16 ? bits << 16 : bits;
  }

  JAXGGML_FN void store(int64_t index, uint32_t value) const {
    const float x = bits_as<float>(value);
    if (bytes_of(type) == 4) {
      static_cast<Word*>(data)[index] = value;
    } else if (bytes_of(type) == 2) {
      static_cast<uint16_t*>(data)[index] =
          type == Element::kF16 ? float_to_half(x) : float_to_bfloat(x);
    } else {
      static_cast<uint8_t*>(data)[index] = value;
    }
  }

 private:
  using Word __attribute__((may_alias)) = uint32_t;  // Other kernels see these bytes as floats.
};

struct alignas(4) Instruction {
  Opcode opcode : 6;
  Rounding rounding : 2;
  uint8_t a, b, c;  // Registers.
};

struct Part {
  FastDivisor sizes[kPartAxes];
  uint32_t count;  // Of all positions.
  Reduction reduction;
  uint8_t load_count, constant_count, instruction_count;
  bool has_narrow_loads;  // Of fewer than 32 bits.
  Access store;
  Access places;  // Without data if the store does not move.
  int64_t place_unit;
  uint32_t last_place;  // Later ones would move the store out of its array.
  Access loads[kPartLoads];
  uint32_t constants[int(Most::kConstants)];
  Instruction instructions[int(Most::kInstructions)];

  constexpr int first_result() const { return load_count + constant_count; }
  constexpr int register_count() const { return first_result() + instruction_count; }
  constexpr uint32_t columns() const { return sizes[kPartAxes - 1].count; }

  JAXGGML_FN Position position_of(uint32_t number) const {
    Position position;
    JAXGGML_UNROLL
    for (int i = kPartAxes - 1; i > 0; --i) {
      const auto [outer, own] = sizes[i].divmod(number);
      position.along[i] = own, number = outer;
    }
    position.along[0] = number;
    return position;
  }

  // Stores at `index`, moved by `place`. A negative place drops the value.
  JAXGGML_FN void store_at(int64_t index, uint32_t place, uint32_t value) const {
    if (place <= last_place) store.store(index + place * place_unit, value);
  }
};

// The parts of these steps, with this call's addresses.
std::vector<Part> parts_of(std::span<const ElementwiseStep> steps);

// JAX's maximum and minimum give NaN if either operand is, unlike fmaxf and fminf.
JAXGGML_FN float maximum(float a, float b) { return a > b || a != a ? a : b; }
JAXGGML_FN float minimum(float a, float b) { return a < b || a != a ? a : b; }

JAXGGML_FN float identity_of(Reduction reduction) {
  return reduction == Reduction::kMax ? -INFINITY : 0;
}

JAXGGML_FN float combined(Reduction reduction, float a, float b) {
  return reduction == Reduction::kMax ? maximum(a, b) : a + b;
}

JAXGGML_FN uint32_t rounded(Rounding rounding, uint32_t bits) {
  const float x = bits_as<float>(bits);
  if (rounding == Rounding::kFloat16) return bits_as<uint32_t>(half_to_float(float_to_half(x)));
  return rounding == Rounding::kBfloat16 ? uint32_t{float_to_bfloat(x)} << 16 : bits;
}

// A register, read as whichever type an instruction wants.
struct Register {
  uint32_t bits;

  JAXGGML_FN Register(uint32_t bits) : bits(bits) {}
  JAXGGML_FN Register(int32_t number) : bits(number) {}
  JAXGGML_FN Register(bool truth) : bits(truth) {}
  JAXGGML_FN Register(float number) : bits(bits_as<uint32_t>(number)) {}

  JAXGGML_FN float f() const { return bits_as<float>(bits); }
  JAXGGML_FN int32_t i() const { return bits; }
};

// As XLA converts: towards zero, with saturation, and NaN to zero.
JAXGGML_FN int32_t to_int(float x) {
  return x >= 0x1p31f ? INT32_MAX : x <= -0x1p31f ? INT32_MIN : x == x ? int32_t(x) : 0;
}

// Calls `apply` with the instruction as a function of three registers. The CPU puts its loop in
// there, so that it chooses once for many elements.
JAXGGML_FN void with_function(Opcode opcode, auto apply) {
  using R = Register;
#define JAXGGML_CASE(name, expression) \
  case Opcode::name:                   \
    return apply([](R a, R b, R c) -> R { return expression; })
  switch (opcode) {
    JAXGGML_CASE(kAdd, a.f() + b.f());
    JAXGGML_CASE(kSub, a.f() - b.f());
    JAXGGML_CASE(kMul, a.f() * b.f());
    JAXGGML_CASE(kNeg, a.bits ^ 1u << 31);
    JAXGGML_CASE(kSelect, a.bits ? c.bits : b.bits);
    JAXGGML_CASE(kCopy, a);
    JAXGGML_CASE(kDiv, a.f() / b.f());
    JAXGGML_CASE(kMax, maximum(a.f(), b.f()));
    JAXGGML_CASE(kMin, minimum(a.f(), b.f()));
    JAXGGML_CASE(kPow, powf(a.f(), b.f()));
    JAXGGML_CASE(kAbs, fabsf(a.f()));
    JAXGGML_CASE(kFloor, floorf(a.f()));
    JAXGGML_CASE(kCeil, ceilf(a.f()));
    JAXGGML_CASE(kSqrt, sqrtf(a.f()));
    JAXGGML_CASE(kRsqrt, inverse_root(a.f()));
    JAXGGML_CASE(kExp, expf(a.f()));
    JAXGGML_CASE(kExpm1, expm1f(a.f()));
    JAXGGML_CASE(kLog, logf(a.f()));
    JAXGGML_CASE(kLog1p, log1pf(a.f()));
    JAXGGML_CASE(kLogistic, 1 / (1 + expf(-a.f())));
    JAXGGML_CASE(kTanh, tanhf(a.f()));
    JAXGGML_CASE(kErf, erff(a.f()));
    JAXGGML_CASE(kErfc, erfcf(a.f()));
    JAXGGML_CASE(kSin, sinf(a.f()));
    JAXGGML_CASE(kCos, cosf(a.f()));
    JAXGGML_CASE(kLess, a.f() < b.f());
    JAXGGML_CASE(kLessEqual, a.f() <= b.f());
    JAXGGML_CASE(kEqual, a.f() == b.f());
    JAXGGML_CASE(kIntAdd, a.bits + b.bits);
    JAXGGML_CASE(kIntSub, a.bits - b.bits);
    JAXGGML_CASE(kIntMul, a.bits * b.bits);
    JAXGGML_CASE(kIntMax, std::max(a.i(), b.i()));
    JAXGGML_CASE(kIntMin, std::min(a.i(), b.i()));
    JAXGGML_CASE(kIntLess, a.i() < b.i());
    JAXGGML_CASE(kIntLessEqual, a.i() <= b.i());
    JAXGGML_CASE(kIntEqual, a.bits == b.bits);
    JAXGGML_CASE(kAnd, a.bits & b.bits);
    JAXGGML_CASE(kOr, a.bits | b.bits);
    JAXGGML_CASE(kXor, a.bits ^ b.bits);
    JAXGGML_CASE(kToFloat, float(a.i()));
    JAXGGML_CASE(kToInt, to_int(a.f()));
  }
#undef JAXGGML_CASE
}

}  // namespace jaxggml
