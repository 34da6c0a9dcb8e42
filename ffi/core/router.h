// Chooses one token's experts. A thread group does the work: a warp on CUDA, one thread on CPU.
//
// `ThreadGroup` has kSize, `rank()`, `sync()`, and `max`, `min` and `sum` over its members' values.
#pragma once

#include "core/problems.h"

namespace jaxggml {

// Integers in the order of the floats. Both zeros tie, and a NaN is best, so that it shows.
JAXGGML_FN int32_t key_of(float value) {
  const int32_t bits = bits_as<int32_t>(value), magnitude = bits & INT32_MAX;
  return value != value ? INT32_MAX : bits < 0 ? -magnitude : magnitude;
}

// Turns a logit into its score.
struct Scoring {
  bool sigmoid;
  float peak = 0, total = 1;  // Of the softmax.

  JAXGGML_FN float operator()(float logit) const {
    const float power = expf(sigmoid ? -logit : logit - peak);
    return sigmoid ? quotient(1, 1 + power) : quotient(power, total);
  }
};

// Added to the sum of the chosen scores, since sigmoids can all be zero.
inline constexpr float kLeastScoreSum = 1e-20f;

template <class ThreadGroup>
class Router {
 public:
  // `scratch` has routing.scratch_words(), and is the thread group's own.
  JAXGGML_FN Router(const Routing& routing, int64_t token, int32_t* scratch)
      : routing_(routing),
        token_(token),
        keys_(scratch),
        group_keys_(keys_ + routing.experts),
        chosen_(group_keys_ + routing.groups) {}

  JAXGGML_FN void run() {
    real_ = routing_.is_real(token_);
    const bool grouped = routing_.top_groups < routing_.groups, biased = routing_.bias.data;
    read_logits();
    if (!routing_.sigmoid && (grouped || biased || !routing_.normalize)) prepare_softmax();
    // Without a bias the logits are the keys: they still differ where scores round to 0 or 1.
    if (biased) add_bias();
    if (grouped) drop_lesser_groups();
    // Each round's time goes by the keys that a member holds.
    const uint32_t each = (routing_.experts - 1) / ThreadGroup::kSize + 1;
    each <= 2 ? choose<2>() : each <= 4 ? choose<4>() : choose<kAtOnce>();
    weigh();
  }

 private:
  static constexpr int32_t kTaken = INT32_MIN;
  static constexpr uint32_t kAtOnce = 8;

  JAXGGML_FN static float value_of(int32_t key) {
    return key < 0 ? -bits_as<float>(-key) : bits_as<float>(key);
  }

  // Divides the numbers below `count` among the thread group, and calls `body` for this thread's.
  JAXGGML_FN static void for_each_own(uint32_t count, auto body) {
    for (uint32_t i = ThreadGroup::rank(); i < count; i += ThreadGroup::kSize) body(i);
  }

  // One token's time is nearly all latency, so a member works on kAtOnce experts at a time, without
  // branches. Gives each expert the key `new_key(expert)`.
  JAXGGML_FN void set_keys(auto new_key) {
    const uint32_t experts = routing_.experts;
    for (uint32_t first = ThreadGroup::rank(); first < experts;
         first += kAtOnce * ThreadGroup::kSize) {
      int32_t keys[kAtOnce];
      JAXGGML_UNROLL
      for (uint32_t i = 0, e = first; i < kAtOnce; ++i, e += ThreadGroup::kSize) {
        keys[i] = new_key(e < experts ? e : first);
      }
      JAXGGML_UNROLL
      for (uint32_t i = 0, e = first; i < kAtOnce; ++i, e += ThreadGroup::kSize) {
        if (e < experts) keys_[e] = keys[i];
      }
    }
  }

  JAXGGML_FN void read_logits() {
    routing_.logits.specialize([&](InputFloats logits) {
      set_keys([&](uint32_t e) { return key_of(logits[token_ * routing_.experts + e]); });
    });
  }

  JAXGGML_FN void prepare_softmax() {
    scoring_.peak = value_of(ThreadGroup::max(own_best(0).key));
    float total = 0;
    for_each_own(routing_.experts,
                 [&](uint32_t e) { total += expf(value_of(keys_[e]) - scoring_.peak); });
    scoring_.total = ThreadGroup::sum(total);
  }

  JAXGGML_FN void add_bias() {
    routing_.bias.specialize([&](InputFloats bias) {
      set_keys([&](uint32_t e) { return key_of(scoring_(value_of(keys_[e])) + bias[e]); });
    });
  }

  JAXGGML_FN void drop_lesser_groups() {
    const uint32_t size = routing_.experts / routing_.groups;
    const auto merit = [&](int32_t key) {
      return routing_.bias.data ? value_of(key) : scoring_(value_of(key));
    };
    ThreadGroup::sync();
    for_each_own(routing_.groups, [&](uint32_t group) {
      int32_t best = kTaken, second = kTaken;
      for (uint32_t i = 0; i < size; ++i) {
        const int32_t key = keys_[group * size + i], lesser = key < best ? key : best;
        best = key > best ? key : best;
        second = lesser > second ? lesser : second;
      }
      group_keys_[group] = key_of(merit(best) + (routing_.two_per_group ? merit(second) : 0));
    });
    ThreadGroup::sync();
    for_each_own(routing_.groups, [&](uint32_t group) {
      const int32_t own = group_keys_[group];
      uint32_t better = 0;
      for (uint32_t other = 0; other < routing_.groups; ++other) {
        better += group_keys_[other] > own || (group_keys_[other] == own && other < group);
      }
      if (better < routing_.top_groups) return;
      for (uint32_t i = 0; i < size; ++i) keys_[group * size + i] = kTaken;
    });
    ThreadGroup::sync();
  }

  struct Candidate {
    int32_t key = kTaken, expert = 0;
  };

  // The best of this member's experts from `first` on, if it beats `best`.
  JAXGGML_FN Candidate own_best(uint32_t first, Candidate best = {}) const {
    for (uint32_t e = first + ThreadGroup::rank(); e < routing_.experts; e += ThreadGroup::kSize) {
      if (keys_[e] > best.key) best = {keys_[e], int32_t(e)};
    }
    return best;
  }

  // A member holds its first keys in registers, and for most models those are all.
  template <uint32_t kHeld>
  JAXGGML_FN void choose() {
    const auto expert_of = [](uint32_t i) -> int32_t {
      return ThreadGroup::rank() + i * ThreadGroup::kSize;
    };
    int32_t held[kHeld];
    JAXGGML_UNROLL
    for (uint32_t i = 0; i < kHeld; ++i) {
      held[i] = uint32_t(expert_of(i)) < routing_.experts ? keys_[expert_of(i)] : kTaken;
    }
    for (uint32_t slot = 0; slot < routing_.used; ++slot) {
      Candidate own;
      JAXGGML_UNROLL
      for (uint32_t i = 0; i < kHeld; ++i) own.key = held[i] > own.key ? held[i] : own.key;
      JAXGGML_UNROLL
      for (int i = kHeld - 1; i >= 0; --i)
        own.expert = held[i] == own.key ? expert_of(i) : own.expert;
      if (routing_.experts > kHeld * ThreadGroup::kSize)
        own = own_best(kHeld * ThreadGroup::kSize, own);

      const int32_t expert =
          ThreadGroup::min(own.key == ThreadGroup::max(own.key) ? own.expert : INT32_MAX);
      JAXGGML_UNROLL
      for (uint32_t i = 0; i < kHeld; ++i) held[i] = expert == expert_of(i) ? kTaken : held[i];
      if (expert == own.expert) keys_[expert] = kTaken, chosen_[slot] = expert;
    }
    ThreadGroup::sync();
  }

  // From here on, `keys_` holds the chosen experts' logits.
  JAXGGML_FN void weigh() {
    const uint32_t used = routing_.used;
    int32_t peak = kTaken;
    for_each_own(used, [&](uint32_t slot) {
      routing_.ids[token_ * used + slot] = real_ ? chosen_[slot] : -1;
      keys_[slot] = key_of(routing_.logits[token_ * routing_.experts + chosen_[slot]]);
      peak = keys_[slot] > peak ? keys_[slot] : peak;
    });
    float divisor = 1;
    if (routing_.normalize) {
      scoring_ = {routing_.sigmoid, value_of(ThreadGroup::max(peak))};
      float sum = 0;
      for_each_own(used, [&](uint32_t slot) { sum += scoring_(value_of(keys_[slot])); });
      divisor = ThreadGroup::sum(sum) + kLeastScoreSum;
    }
    for_each_own(used, [&](uint32_t slot) {
      const float weight = quotient(scoring_(value_of(keys_[slot])), divisor);
      routing_.weights.store(token_ * used + slot, routing_.scale * weight);
    });
  }

  const Routing& routing_;
  const int64_t token_;
  int32_t *const keys_, *const group_keys_, *const chosen_;
  bool real_ = true;
  Scoring scoring_{routing_.sigmoid};
};

}  // namespace jaxggml
