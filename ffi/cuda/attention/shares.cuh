// Who takes which positions. Only the card knows the lengths, so each warp works this out itself.
#pragma once

#include "cuda/attention/pass.h"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {

struct Steps {
  uint32_t first, end;
};

JAXGGML_FN Steps steps_over(Extent extent, uint32_t step_log2) {
  const uint32_t first = extent.first >> step_log2;
  return {first, extent.end > extent.first ? ((extent.end - 1) >> step_log2) + 1 : first};
}

// Only a team's first and last shares can be partial, and they have a slot each.
JAXGGML_FN uint32_t slot_of(uint32_t team, bool starts_sequence) {
  return 2 * team + starts_sequence;
}

struct Share {
  uint32_t sequence;
  Steps steps;
  bool whole;
  uint32_t slot;

  // The steps in which any of the rows from `first` to `last` sees something.
  JAXGGML_FN Steps for_rows(const AttentionPass& pass, uint32_t first, uint32_t last) const {
    const Extent extent = pass.seen_by(sequence, pass.query_heads.split(first).high,
                                       pass.query_heads.split(last).high);
    const Steps seen = steps_over(extent, pass.step_log2);
    const uint32_t from = max(steps.first, seen.first);
    return {from, max(from, min(steps.end, seen.end))};
  }
};

// All lanes of a warp call each method together.
class Pool {
 public:
  JAXGGML_FN Pool(const AttentionPass& pass, uint32_t index)
      : pass_(pass),
        first_(pass.round.first_sequence + index * pass.pool_sequences),
        end_(min(first_ + pass.pool_sequences, pass.round.end_sequence)),
        total_(steps_before(end_)),
        quota_(max(pass.teams.split(total_ + pass.teams.count - 1).high, pass.fewest_steps)) {}

  JAXGGML_FN void for_each_share(uint32_t team, auto work) const {
    uint32_t next = team * quota_;
    const uint32_t end = min(next + quota_, total_);
    if (next >= end) return;
#pragma unroll 1
    for (auto [sequence, start] = find(next); next < end; ++sequence, start = next) {
      const auto [first, last] = steps_of(sequence);
      const uint32_t from = first + (next - start), taken = min(last - from, end - next);
      work(Share{sequence, {from, from + taken}, taken == last - first, slot_of(team, from == first)});
      next += taken;
    }
  }

  struct Teams {
    uint32_t first, count;
  };

  JAXGGML_FN Teams teams_of(uint32_t sequence) const {
    const uint32_t start = steps_before(sequence), first = start / quota_;
    return {first, (start + count_of(sequence) - 1) / quota_ - first + 1};
  }

 private:
  struct Place {
    uint32_t sequence, start;
  };

  // At least one, since some team has to write an empty sequence's zeros.
  JAXGGML_FN Steps steps_of(uint32_t sequence) const {
    const auto [first, end] =
        steps_over(pass_.seen_by(sequence, 0, pass_.tokens - 1), pass_.step_log2);
    return {first, max(end, first + 1)};
  }

  JAXGGML_FN uint32_t count_of(uint32_t sequence) const {
    const auto [first, end] = steps_of(sequence);
    return end - first;
  }

  JAXGGML_FN uint32_t steps_before(uint32_t sequence) const {
    uint32_t own = 0;
#pragma unroll 1
    for (uint32_t i = first_ + threadIdx.x % 32; i < sequence; i += 32) own += count_of(i);
    return __reduce_add_sync(~0u, own);
  }

  JAXGGML_FN Place find(uint32_t step) const {
    if (pass_.pool_sequences == 1) return {first_, 0};
    for (uint32_t base = first_, before = 0;; base += 32) {
      const uint32_t sequence = base + threadIdx.x % 32;
      const uint32_t own = sequence < end_ ? count_of(sequence) : 0;
      const bool earlier = before + scan_warp(own) <= step;
      const uint32_t skipped = __popc(__ballot_sync(~0u, earlier));
      before += __reduce_add_sync(~0u, earlier ? own : 0);
      if (skipped < 32) return {base + skipped, before};
    }
  }

  const AttentionPass& pass_;
  const uint32_t first_, end_, total_, quota_;
};

}  // namespace jaxggml::cuda
