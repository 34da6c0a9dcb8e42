// A plan: the steps of one compiled call, read and checked once, and grouped into launches.
//
// From one call to the next, only the addresses of the buffers change.
#pragma once

#include "plan/reader.h"
#include "steps/all.h"

namespace jaxggml {

using Addresses = std::span<void* const>;

// The visitor that points a step's arrays at this call's buffers.
struct Binder {
  Addresses addresses;

  void bind(Array& array) const {
    if (array) array.data = static_cast<char*>(addresses[array.buffer]) + array.offset;
  }
  void bind(Blocks& blocks) const { bind(blocks.data), bind(blocks.scale), bind(blocks.bias); }
  void bind(std::vector<Array>& list) const {
    for (Array& array : list) bind(array);
  }

  void operand(const char*, auto& array, Kind, StepReader::Axes, int) const { bind(array); }
  void result(const char*, auto& array, Kind, StepReader::Axes, int) const { bind(array); }
  void update(const char*, Array& array, const auto&, int) const { bind(array); }
  void attribute(const char*, const auto&) const {}
  void limit(const char*, const Size&, int64_t) const {}

  template <class Step>
  Step operator()(Step step) const {
    step.visit(*this);
    return step;
  }
};

// What an FFI call says of its plan; see reader.h.
struct EncodedPlan {
  std::string path;
  std::vector<int64_t> layouts;
  std::vector<Attributes> sets;
  std::vector<Buffer> buffers;
  int32_t first_result;
};

// `Step` is the variant of one platform's steps.
template <class Step>
class Plan {
 public:
  struct Launch {
    std::vector<Step> steps;  // Several only if their declaration has `shares_launches`.
    bool can_read_ahead = true;
    // Whether it may run in one kernel with the launch before, whose results it reads.
    bool continues = false;

    // Passes the steps to the `run` that their declaration names, with this call's addresses.
    void run(const Binder& bound, const auto& context) const {
      std::visit([&](const auto& first) { run_like(first, bound, context); }, steps[0]);
    }

    template <class Own>
    std::vector<Own> all(const Binder& bound) const {
      std::vector<Own> own;
      own.reserve(steps.size());
      for (const Step& step : steps) own.push_back(bound(std::get<Own>(step)));
      return own;
    }

   private:
    template <class Own>
    void run_like(const Own& first, const Binder& bound, const auto& context) const {
      if constexpr (Own::kSharesLaunches) {
        context.start(std::span<const Own>(all<Own>(bound)));
      } else {
        context.start(bound(first));
      }
    }
  };

  explicit Plan(EncodedPlan encoded) : encoded_(std::move(encoded)) {
    WordReader words(encoded_.layouts);
    for (int64_t left = words.next_up_to(INT32_MAX); left > 0; --left) read_step(words);
    require(words.empty(), "the layouts go on past the last step");
  }

  Plan(const Plan&) = delete;  // Its arrays' shapes are views of its own words.

  const std::string& path() const { return encoded_.path; }
  std::span<const Launch> launches() const { return launches_; }

  // A result that updates an operand normally shares its buffer, but in a loop XLA may point either
  // of them into a stack of slices. This calls `copy(to, from, bytes)` for those.
  void copy_updated(const Binder& bound, auto copy) const {
    for (auto [before, after] : updates_) {
      bound.bind(before), bound.bind(after);
      if (before.data != after.data) copy(after.data, before.data, after.bytes());
    }
  }

 private:
  enum class Sharing { kNone, kJoins, kContinues };  // As in plan/steps.py.

  void read_step(WordReader& words) {
    const Attributes& attributes = encoded_.sets[words.next_up_to(std::ssize(encoded_.sets) - 1)];
    const auto sharing = Sharing(words.next_up_to(int(Sharing::kContinues)));
    const bool joins = sharing == Sharing::kJoins;
    StepReader reader(attributes, words, &encoded_.buffers, encoded_.first_result);
    Step step = reader.read<Step>();
    std::visit(
        [&](auto& own) {
          if constexpr (requires { own.prepared; }) prepare(own);
          require(!joins || (own.kSharesLaunches && !launches_.empty() &&
                             launches_.back().steps[0].index() == step.index()),
                  "a step cannot share the launch before it");
        },
        step);
    Launch& launch = joins ? launches_.back() : launches_.emplace_back();
    launch.continues |= sharing == Sharing::kContinues;
    launch.steps.push_back(std::move(step));
    launch.can_read_ahead &= reader.can_read_ahead();
    updates_.insert(updates_.end(), reader.updates().begin(), reader.updates().end());
  }

  const EncodedPlan encoded_;
  std::vector<Launch> launches_;
  std::vector<std::pair<Array, Array>> updates_;
};

}  // namespace jaxggml
