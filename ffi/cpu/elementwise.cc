// The elementwise step on the CPU. Each instruction runs over a strip of elements, so choosing it
// costs little, and its loop vectorizes.
#include "ops/elementwise.h"

#include "cpu/context.h"

namespace jaxggml::cpu {
namespace {

constexpr uint32_t kStrip = 128;
constexpr int kLast = kPartAxes - 1;

// Calls `body` with a copy whose type is a constant, so that its loop has no branches.
void specialize(Access access, auto body) {
  const auto as = [&](Element type) __attribute__((always_inline)) {
    access.type = type;
    body(access);
  };
  if (access.type == Element::kF16) return as(Element::kF16);
  if (access.type == Element::kBF16) return as(Element::kBF16);
  return access.type == Element::kBool ? as(Element::kBool) : as(Element::kF32);
}

class Interpreter {
 public:
  explicit Interpreter(const Part& part) : part_(part) {
    for (int i = 0; i < part.constant_count; ++i) {
      std::fill_n(registers_[part.load_count + i], std::min(kStrip, part.columns()),
                  part.constants[i]);
    }
  }

  // The elements of one row, from `first` to `end`. A reduction must be given all of them.
  void run(uint32_t row, uint32_t first, uint32_t end) {
    Position position = part_.position_of(row * part_.columns());
    // The sum is kept in double, which is as accurate as XLA's sum of many partial sums.
    double sum = 0;
    float peak = -INFINITY;
    for (; first < end; first += kStrip) {
      position.along[kLast] = first;
      const uint32_t count = std::min(kStrip, end - first);
      const uint32_t* results = evaluate(position, count);
      if (part_.reduction == Reduction::kNone) store(position, results, count);
      for (uint32_t i = 0; part_.reduction != Reduction::kNone && i < count; ++i) {
        sum += bits_as<float>(results[i]), peak = maximum(peak, bits_as<float>(results[i]));
      }
    }
    if (part_.reduction == Reduction::kNone) return;
    const Register total = part_.reduction == Reduction::kSum ? float(sum) : peak;
    part_.store.store(part_.store.index(position), total.bits);
  }

 private:
  const uint32_t* evaluate(const Position& position, uint32_t count) {
    for (int load = 0; load < part_.load_count; ++load) {
      uint32_t* __restrict to = registers_[load];
      specialize(part_.loads[load], [&](Access from) __attribute__((always_inline)) {
        const int64_t start = from.index(position), stride = from.strides[kLast];
        if (stride == 1) {
          for (int64_t i = 0; i < count; ++i) to[i] = from.widen(from.bits(start + i));
        } else {
          for (int64_t i = 0; i < count; ++i) to[i] = from.widen(from.bits(start + i * stride));
        }
      });
    }
    for (int n = 0; n < part_.instruction_count; ++n) {
      const Instruction own = part_.instructions[n];
      const uint32_t *a = registers_[own.a], *b = registers_[own.b], *c = registers_[own.c];
      uint32_t* __restrict to = registers_[part_.first_result() + n];
      with_function(own.opcode, [&](auto function) {
        for (uint32_t i = 0; i < count; ++i) to[i] = function(a[i], b[i], c[i]).bits;
      });
      if (own.rounding == Rounding::kBfloat16) {
        for (uint32_t i = 0; i < count; ++i) to[i] = rounded(Rounding::kBfloat16, to[i]);
      } else if (own.rounding == Rounding::kFloat16) {
        for (uint32_t i = 0; i < count; ++i) to[i] = rounded(Rounding::kFloat16, to[i]);
      }
    }
    return registers_[part_.register_count() - 1];
  }

  void store(const Position& position, const uint32_t* results, uint32_t count) const {
    const Access& places = part_.places;
    const int64_t start = part_.store.index(position), stride = part_.store.strides[kLast];
    if (places.data) {
      const int64_t first = places.index(position);
      for (int64_t i = 0; i < count; ++i) {
        part_.store_at(start + i * stride, places.bits(first + i * places.strides[kLast]),
                       results[i]);
      }
      return;
    }
    specialize(part_.store, [&](Access to) __attribute__((always_inline)) {
      for (int64_t i = 0; i < count; ++i) to.store(start + i * stride, results[i]);
    });
  }

  const Part& part_;
  alignas(64) uint32_t registers_[kPartRegisters][kStrip];
};

}  // namespace

void run(std::span<const ElementwiseStep> steps, const Context& context) {
  for (const Part& part : parts_of(steps)) {
    const uint32_t columns = part.columns();
    const uint32_t length = part.reduction == Reduction::kNone ? kStrip : columns;
    const int64_t per_row = ceil_div(columns, length), pieces = part.count / columns * per_row;
    // One thread makes a cache update, so that the last of equal places wins, as it does in XLA.
    const int64_t cost = int64_t{part.count} * part.register_count();
    const int threads = part.places.data ? 1 : context.workers.threads_for(cost);
    context.workers.run(threads, threads, [&](int64_t task, int) {
      Interpreter interpreter(part);
      for (int64_t i = pieces * task / threads; i < pieces * (task + 1) / threads; ++i) {
        const uint32_t first = i % per_row * length;
        interpreter.run(i / per_row, first, std::min(first + length, columns));
      }
    });
  }
}

}  // namespace jaxggml::cpu
