#include "ops/elementwise.h"

#include "plan/reader.h"

namespace jaxggml {

// The parts of a step, without their addresses.
struct ElementwiseParts {
  // Where one of a part's accesses starts: in which input, or in the result, and at which byte.
  struct Origin {
    int32_t input;
    int64_t offset;
  };
  static constexpr int32_t kResult = -1;

  struct Unbound {
    Part part;
    std::vector<Origin> origins;  // Of the loads, the store and, if it has them, the places.
  };

  std::vector<Unbound> parts;
};

namespace {

using Origin = ElementwiseParts::Origin;

class PartReader {
 public:
  PartReader(const ElementwiseStep& step, WordReader& words) : step_(step), words_(words) {}

  ElementwiseParts::Unbound read() {
    int64_t count = 1;
    for (FastDivisor& size : part_.sizes) {
      const int64_t own = words_.next_up_to(INT32_MAX);
      require(own > 0, "operands must not be empty");
      size = own, count = narrow(count * own);
    }
    part_.count = count;
    part_.reduction = Reduction(words_.next_up_to(int(Reduction::kMax)));
    part_.load_count = words_.next_up_to(kPartLoads);
    part_.constant_count = words_.next_up_to(int(Most::kConstants));
    part_.instruction_count = words_.next_up_to(int(Most::kInstructions));
    require(part_.instruction_count > 0, "a part needs an instruction");
    const bool moves = words_.next_up_to(1);

    for (Access& load : std::span(part_.loads, part_.load_count)) {
      read_access(load, false);
      part_.has_narrow_loads |= load.bytes < 4;
    }
    const int64_t room = read_access(part_.store, true);
    if (moves) {
      read_access(part_.places, false);
      require(part_.places.type == Element::kInt32 && step_.place_unit > 0 &&
                  part_.reduction == Reduction::kNone,
              "a part has bad places");
      part_.place_unit = step_.place_unit;
      part_.last_place = std::min<int64_t>(room / step_.place_unit, INT32_MAX);
    }
    for (uint32_t& bits : std::span(part_.constants, part_.constant_count)) bits = words_.next();
    for (int i = 0; i < part_.instruction_count; ++i) read_instruction(i);
    return {part_, std::move(origins_)};
  }

 private:
  // Checks that it stays inside its array, and gives how many elements follow the last it touches.
  int64_t read_access(Access& access, bool is_result) {
    const int64_t input = words_.next_up_to(is_result ? 0 : std::ssize(step_.inputs) - 1);
    const Array& array = is_result ? step_.y : step_.inputs[input];
    require(array.type != Element::kUint8 && array.type != Element::kF8E4M3,
            "an elementwise step cannot take this type");
    const int64_t start = words_.next_up_to(array.count - 1);
    int64_t lowest = start, highest = start;
    for (int i = 0; i < kPartAxes; ++i) {
      const int64_t stride = words_.next();
      require(stride >= -INT32_MAX && stride <= INT32_MAX, "a stride is too large");
      access.strides[i] = stride;
      (stride < 0 ? lowest : highest) += stride * (part_.sizes[i].count - 1);
    }
    require(lowest >= 0 && highest < array.count, "a part reaches outside an array");
    require(highest - lowest <= INT32_MAX, "a part spans too many elements");
    access.type = array.type, access.bytes = bytes_of(array.type);
    origins_.push_back(
        {is_result ? ElementwiseParts::kResult : int32_t(input), start * bytes_of(array.type)});
    return array.count - 1 - highest;
  }

  void read_instruction(int number) {
    Instruction& instruction = part_.instructions[number];
    instruction.opcode = Opcode(words_.next_up_to(int(Opcode::kToInt)));
    instruction.rounding = Rounding(words_.next_up_to(int(Rounding::kBfloat16)));
    for (uint8_t* operand : {&instruction.a, &instruction.b, &instruction.c}) {
      *operand = words_.next_up_to(part_.first_result() + number - 1);
    }
  }

  const ElementwiseStep& step_;
  WordReader& words_;
  Part part_{};
  std::vector<Origin> origins_;
};

}  // namespace

void prepare(ElementwiseStep& step) {
  const auto prepared = std::make_shared<ElementwiseParts>();
  for (WordReader words(step.program); !words.empty();) {
    prepared->parts.push_back(PartReader(step, words).read());
  }
  step.prepared = prepared;
}

std::vector<Part> parts_of(std::span<const ElementwiseStep> steps) {
  std::vector<Part> parts;
  for (const ElementwiseStep& step : steps) {
    for (const auto& [unbound, origins] : step.prepared->parts) {
      Part& part = parts.emplace_back(unbound);
      for (size_t i = 0; i < origins.size(); ++i) {
        const auto [input, offset] = origins[i];
        const bool is_result = input == ElementwiseParts::kResult;
        Access& access = i < part.load_count ? part.loads[i] : is_result ? part.store : part.places;
        access.data = (is_result ? step.y : step.inputs[input]).as<char>() + offset;
      }
    }
  }
  return parts;
}

}  // namespace jaxggml
