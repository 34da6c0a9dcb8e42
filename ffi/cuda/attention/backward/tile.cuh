// Which rows a thread block of attention's backward pass has, and the steps that those see.
#pragma once

#include "cuda/attention/backward/pass.h"

namespace jaxggml::cuda {

// One sequence's window, from either side. Tokens are counted through their row.
template <bool kOfQueries>
class Sight {
 public:
  JAXGGML_FN Sight(const Attention& a, uint32_t sequence)
      : window_(a.window_of(sequence)), start_(a.ragged ? a.layout.start_of(sequence) : 0) {
    window_.tokens = a.layout.live(sequence).count;
  }

  // The rows of the other side that meet any of this side's, from `from` to `last`.
  JAXGGML_FN Extent of(int32_t from, int32_t last) const {
    if constexpr (kOfQueries) return window_.seen_by(max(from - start_, 0), last - start_);
    last = min(last, window_.length - 1);
    const int32_t first = min(max(from - window_.end + 1, 0), window_.tokens);
    const int32_t end = last < from ? first : min(last - window_.first + 1, window_.tokens);
    return {start_ + first, start_ + max(end, first)};
  }

 private:
  Window window_;
  int32_t start_;
};

struct BackwardStep {
  uint32_t sequence, head;  // Of the other side, as it is packed.
  int32_t first;
};

template <bool kOfQueries, uint32_t kRows, uint32_t kStep>
struct BackwardTile {
  uint32_t sequence, head, split, first;

  // Under a causal mask, the longest tiles come first: the first keys, and the last queries.
  JAXGGML_FN BackwardTile(const BackwardPass& pass, uint32_t index) {
    const Attention& a = pass.attention;
    const uint32_t splits = kOfQueries ? 1 : pass.splits, heads = own(pass).heads.count;
    const uint32_t tiles = ceil_div(kOfQueries ? a.tokens : a.capacity, kRows);
    split = index % splits, index /= splits;
    head = index % heads, index /= heads;
    first = kRows * (kOfQueries ? tiles - 1 - index % tiles : index % tiles);
    sequence = index / tiles;
  }

  JAXGGML_FN static const PackedSide& own(const BackwardPass& pass) {
    return kOfQueries ? pass.queries : pass.keys;
  }

  JAXGGML_FN static const PackedSide& other(const BackwardPass& pass) {
    return kOfQueries ? pass.keys : pass.queries;
  }

  // Calls `enter(sight)` for each sequence that the tile has rows of, and then `visit(step)`.
  // Steps go backwards, so that tiles of keys read the same queries at the same time.
  JAXGGML_FN void for_each_step(const BackwardPass& pass, auto enter, auto visit) const {
    const Attention& a = pass.attention;
    uint32_t from = sequence, last = sequence;
    if (kOfQueries && a.ragged) {
      from = a.layout.place_of(first).sequence;
      last = a.layout.place_of(first + kRows - 1).sequence;
    }
    const uint32_t heads = kOfQueries ? 1 : a.group() / pass.splits;
    const uint32_t first_head = kOfQueries ? head / a.group() : head * a.group() + split * heads;
#pragma unroll 1
    for (uint32_t each = from; each <= (kOfQueries ? last : from); ++each) {
      const Sight<kOfQueries> sight(a, each);
      const Extent extent = sight.of(first, first + kRows - 1);
      if (extent.first == extent.end) continue;
      enter(sight);
      BackwardStep step{!kOfQueries && a.ragged ? 0 : each, first_head,
                        int32_t((extent.end - 1) / kStep * kStep)};
#pragma unroll 1
      do {
        visit(step);
        if (++step.head == first_head + heads) step.head = first_head, step.first -= kStep;
      } while (step.first + int32_t{kStep} > extent.first);
    }
  }
};

}  // namespace jaxggml::cuda
