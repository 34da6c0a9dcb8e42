// Reads a step from the attributes of its FFI call, and checks it against its declaration.
//
// A call has the attributes `interface`, `path` and `layouts`, and "0", "1" and so on, which are
// sets of steps' attributes. A set has the operation's `name`, its declared attributes, the format
// `<name>_type` of each array of blocks, and `<name>_at` for each array that the step has, which is
// its position among the step's arrays.
//
// The integers in `layouts` say how many steps there are, and for each: which set it has, how
// it shares a launch with the step before, how many arrays it has, each array, and then the
// length and the entries of its list of integers. An array is its buffer, its offset there, its
// type, its rank and its axes. A rank of -1 stands for the shape of the buffer, which is for
// programs that were exported with a symbolic batch.
#pragma once

#include <initializer_list>
#include <map>
#include <string>
#include <tuple>
#include <variant>

#include "plan/arrays.h"

namespace jaxggml {

using Attributes = std::map<std::string, std::variant<int64_t, double, std::string>>;

struct Buffer {
  std::vector<int64_t> shape;
  int64_t bytes;
};

// The integers of `layouts`, of which the arrays' shapes remain views.
class WordReader {
 public:
  explicit WordReader(Words words) : left_(words) {}

  bool empty() const { return left_.empty(); }
  int64_t next() { return take(1)[0]; }

  // A number from 0 to `most`.
  int64_t next_up_to(int64_t most) {
    const int64_t word = next();
    require(word >= 0 && word <= most, "a number in a plan is out of range");
    return word;
  }

  Words take(uint64_t count) {
    require(count <= left_.size(), "the plan ends too soon");
    const Words taken = left_.first(count);
    left_ = left_.subspan(count);
    return taken;
  }

 private:
  Words left_;
};

// The visitor that fills a step. Anything malformed throws std::invalid_argument.
class StepReader {
 public:
  using Axes = std::initializer_list<Axis>;

  // Buffers from `first_result` on are results of the call, and so written by its steps. Without
  // `buffers`, the arrays lie nowhere, which is enough to ask for the size of a workspace.
  StepReader(const Attributes& attributes, WordReader& words, const std::vector<Buffer>* buffers,
             int32_t first_result);

  // The step among the alternatives of `Step` that the attributes name.
  template <class Step>
  Step read() {
    Step step;
    const bool is_known = [&]<class... Each>(std::variant<Each...>&) {
      return ((Each::kName == get<std::string>("name") && (step.template emplace<Each>(), true)) ||
              ...);
    }(step);
    require(is_known, "a step names no operation of this platform");
    std::visit([&](auto& own) { own.visit(*this); }, step);
    finish();
    return step;
  }

  // Whether earlier steps write none of the operands but the activations.
  bool can_read_ahead() const { return can_read_ahead_; }

  // Pairs of an operand and the result that updates it.
  const std::vector<std::pair<Array, Array>>& updates() const { return updates_; }

  void operand(const std::string& name, Array& array, Kind kind, Axes axes, int flags);
  void operand(const std::string& name, Blocks& blocks, Kind kind, Axes axes, int flags);
  void operand(const std::string& name, std::vector<Array>& list, Kind kind, Axes axes, int flags);
  void result(const std::string& name, Array& array, Kind kind, Axes axes, int flags);
  void result(const std::string& name, Blocks& blocks, Kind kind, Axes axes, int flags);
  void update(const std::string& name, Array& array, const Array& before, int flags);
  void update(const std::string& name, Array& array, const Blocks& before, int flags);

  void attribute(const std::string& name, int64_t& value) { value = get<int64_t>(name); }
  void attribute(const std::string& name, bool& value) { value = get<int64_t>(name); }
  void attribute(const std::string& name, float& value) { value = get<double>(name); }
  void attribute(const std::string& name, Words& value) { value = list_; }
  void limit(const char* label, const Size& size, int64_t most) {
    limits_.emplace_back(label, &size, most);
  }

 private:
  // An array, and how its axes divide among its labels.
  struct Labelled {
    std::string name;
    Words shape;
    int64_t columns;  // The last axis in values, which for blocks differs from the shape's.
    std::vector<Axis> axes;
  };

  template <class T>
  const T& get(const std::string& name) const {
    const auto found = attributes_.find(name);
    check(found != attributes_.end() && std::holds_alternative<T>(found->second), name,
          "is a missing or bad attribute");
    return std::get<T>(found->second);
  }

  static void check(bool condition, const std::string& name, const char* fault);
  Array take(const std::string& name, Kind kind, int flags);
  void read_blocks(const std::string& name, Blocks& blocks, Axes axes);
  void match(const Labelled& array, bool broadcasting_axes);
  void finish();

  const Attributes& attributes_;
  std::vector<Array> arrays_;
  Words list_;
  int32_t first_result_;
  std::vector<Labelled> labelled_;
  std::map<const Size*, size_t> ranks_;
  std::vector<std::pair<Array, Array>> updates_;
  std::vector<std::tuple<const char*, const Size*, int64_t>> limits_;
  bool can_read_ahead_ = true;
};

}  // namespace jaxggml
