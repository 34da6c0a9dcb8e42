// Splits the cache's positions evenly among thread blocks (split-KV). The sequences' lengths are
// known only on the device, so each warp computes its own splits.
#pragma once

#include "cuda/attention/pass.h"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {

// The value that the lanes have, if they have any but zero. Unlike a shuffle, this tells the
// compiler that all that follows is the same across the warp, which frees the lanes' own registers.
template <class T>
JAXGGML_FN T of_warp(T value) {
  return __reduce_or_sync(~0u, value);
}

struct Steps {
  uint32_t first, end;
};

JAXGGML_FN Steps steps_over(Extent extent, uint32_t step_log2) {
  const uint32_t first = extent.first >> step_log2;
  return {first, extent.end > extent.first ? ((extent.end - 1) >> step_log2) + 1 : first};
}

// Only a block group's first and last splits can be less than a whole sequence, so each block group
// has two slots for partials.
JAXGGML_FN uint32_t slot_of(uint32_t block_group, bool starts_sequence) {
  return 2 * block_group + starts_sequence;
}

struct Split {
  uint32_t sequence;
  Window window;
  Steps steps;
  bool whole;
  uint32_t slot;

  // The steps in which any of the rows from `first` to `last` sees something.
  JAXGGML_FN Steps for_rows(const AttentionPass& pass, uint32_t first, uint32_t last) const {
    const Steps seen =
        steps_over(window.seen_by(pass.token_of(first), pass.token_of(last)), pass.step_log2);
    const uint32_t from = max(steps.first, seen.first);
    return {from, max(from, min(steps.end, seen.end))};
  }
};

// A split takes microseconds however short it is, so each sequence counts as enough steps to keep a
// block group to itself. Even an empty one has its zeros to be written.
JAXGGML_FN Steps steps_of(const AttentionPass& pass, Window window) {
  const auto [first, end] = steps_over(window.seen_by(0, pass.tokens - 1), pass.step_log2);
  return {first, max(end, first + pass.fewest_steps)};
}

// The steps that each block group takes of a pool.
JAXGGML_FN uint32_t quota_of(const AttentionPass& pass, uint32_t total) {
  return max(pass.block_groups.divmod(total + pass.block_groups.count - 1).quotient,
             pass.fewest_steps);
}

// A quicker way for a pool of one sequence. Block groups that have no split get no steps.
JAXGGML_FN Split only_split(const AttentionPass& pass, uint32_t sequence, uint32_t block_group) {
  const Window own = pass.window_of(sequence);
  const Window window{of_warp(own.first), of_warp(own.end), of_warp(own.length),
                      of_warp(own.tokens)};
  const auto [first, end] = steps_of(pass, window);
  const uint32_t quota = quota_of(pass, end - first), from = min(first + block_group * quota, end);
  return {sequence,
          window,
          {from, min(from + quota, end)},
          end - first <= quota,
          slot_of(block_group, block_group == 0)};
}

// All lanes of a warp call each method together. They look at 32 sequences at a time. Only the
// constructor goes through all of them: it leaves each lane with where one *stretch* of them
// starts.
class SequencePool {
 public:
  JAXGGML_FN SequencePool(const AttentionPass& pass, uint32_t index)
      : pass_(pass),
        first_(pass.round.first_sequence + index * pass.pool_sequences),
        end_(pass.ragged ? min(max(*pass.pieces, first_), first_ + pass.pool_sequences)
                         : first_ + pass.pool_sequences),
        window_(window_at(first_)) {
    total_ = stretch_start_ = __reduce_add_sync(~0u, count_at(first_, window_, end_));
    if (threadIdx.x % 32 == 0) stretch_start_ = 0;
    if (end_ - first_ > 32) [[unlikely]]
      count_others();
    quota_ = quota_of(pass, total_);
  }

  JAXGGML_FN void for_each_split(uint32_t block_group, auto work) const {
    uint32_t next = block_group * quota_;
    const uint32_t end = min(next + quota_, total_);
    if (next >= end) return;
#pragma unroll 1
    for (auto [sequence, start, window] = find(next);; window = pass_.window_of(++sequence)) {
      const auto [first, last] = steps_of(pass_, window);
      const uint32_t from = first + (next - start), taken = min(last - from, end - next);
      work(Split{sequence,
                 window,
                 {from, from + taken},
                 taken == last - first,
                 slot_of(block_group, from == first)});
      start = next += taken;
      if (next == end) return;
    }
  }

  JAXGGML_FN bool has(uint32_t sequence) const { return sequence < end_; }
  JAXGGML_FN bool is_empty() const { return first_ == end_; }

  // The sequence that the block group ends in.
  JAXGGML_FN uint32_t last_sequence_of(uint32_t block_group) const {
    return find(min((block_group + 1) * quota_, total_) - 1).sequence;
  }

  struct BlockGroups {
    uint32_t first, count;
  };

  JAXGGML_FN BlockGroups block_groups_of(uint32_t sequence) const {
    const uint32_t first = steps_before(sequence) / quota_;
    return {first, (steps_before(sequence + 1) - 1) / quota_ - first + 1};
  }

 private:
  struct Place {
    uint32_t sequence, start;
    Window window;
  };

  // Those after the first 32.
  JAXGGML_FN void count_others() {
#pragma unroll 4
    for (uint32_t base = first_ + 32; base < end_; base += 32) {
      const uint32_t steps = __reduce_add_sync(~0u, count_at(base, window_at(base), end_));
      if (threadIdx.x % 32 > (base - first_) >> pass_.stretch_log2) stretch_start_ += steps;
      total_ += steps;
    }
  }

  JAXGGML_FN Window window_at(uint32_t base) const {
    return is_empty() ? Window{} : pass_.window_of(min(base + threadIdx.x % 32, end_ - 1));
  }

  JAXGGML_FN uint32_t count_at(uint32_t base, Window window, uint32_t limit) const {
    const auto [first, end] = steps_of(pass_, window);
    return base + threadIdx.x % 32 < limit ? end - first : 0;
  }

  JAXGGML_FN Window window_again(uint32_t base) const {
    return base == first_ ? window_ : window_at(base);
  }

  JAXGGML_FN uint32_t steps_before(uint32_t sequence) const {
    const uint32_t stretch = min((sequence - first_) >> pass_.stretch_log2, 31u);
    uint32_t own = threadIdx.x % 32 == stretch ? stretch_start_ : 0;
#pragma unroll 1
    for (uint32_t base = first_ + (stretch << pass_.stretch_log2); base < sequence; base += 32) {
      own += count_at(base, window_again(base), sequence);
    }
    return __reduce_add_sync(~0u, own);
  }

  JAXGGML_FN Place find(uint32_t step) const {
    const bool has_begun = stretch_start_ <= step;
    uint32_t base = first_ + ((__popc(__ballot_sync(~0u, has_begun)) - 1) << pass_.stretch_log2);
    uint32_t before = __reduce_max_sync(~0u, has_begun ? stretch_start_ : 0), lane = 0;
    Window window = window_again(base);
#pragma unroll 1
    for (; pass_.pool_sequences > 1; window = window_at(base += 32)) {
      const uint32_t own = count_at(base, window, end_);
      const bool earlier = before + scan_warp(own) <= step;
      lane = __popc(__ballot_sync(~0u, earlier));
      before += __reduce_add_sync(~0u, earlier ? own : 0);
      if (lane < 32) break;
    }
    const auto its = [&](int32_t field) { return of_warp(threadIdx.x % 32 == lane ? field : 0); };
    return {base + lane,
            before,
            {its(window.first), its(window.end), its(window.length), its(window.tokens)}};
  }

  const AttentionPass& pass_;
  const uint32_t first_, end_;
  const Window window_;  // This lane's, of the first 32.
  uint32_t stretch_start_, total_, quota_;
};

}  // namespace jaxggml::cuda
