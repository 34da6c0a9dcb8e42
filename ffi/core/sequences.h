// Where each sequence of a batch keeps its tokens, and its part of a cache.
#pragma once

#include <algorithm>

#include "core/numeric.h"

namespace jaxggml {

// A number for each sequence: one of its own, one that all share, or a constant.
struct PerSequence {
  const int32_t* data = nullptr;
  uint32_t stride = 0;
  int32_t constant = 0;

  JAXGGML_FN int32_t operator[](uint32_t sequence) const {
    return data ? data[sequence * stride] : constant;
  }
};

// Tokens, numbered through all sequences.
struct TokenRange {
  uint32_t first, count;

  JAXGGML_FN uint32_t end() const { return first + count; }
};

// Which tokens each sequence has. Either each has a row of equally many, of which the first
// `lengths` are live. Or they are *ragged*: they lie end to end, and sequence b has those from
// starts[b] up to starts[b + 1]. Tokens that are live in no sequence are padding.
//
// Whatever `starts` and `lengths` hold, every answer lies within the tokens.
struct TokenLayout {
  bool is_ragged = false;
  const int32_t* starts = nullptr;
  PerSequence lengths{.constant = INT32_MAX};
  uint32_t sequences = 0;
  int32_t count = 0;  // Of all tokens.
  FastDivisor row;    // Of one row. Ragged tokens lie in one.

  JAXGGML_FN uint32_t start_of(uint32_t sequence) const {
    return is_ragged ? std::min(std::max(starts[sequence], 0), count) : sequence * row.count;
  }

  JAXGGML_FN TokenRange live(uint32_t sequence) const {
    const uint32_t first = start_of(sequence), end = std::max(start_of(sequence + 1), first);
    return {first, std::min<uint32_t>(end - first, std::max(lengths[sequence], 0))};
  }

  // Calls `visit(range)` for the padding beside a sequence. All sequences together cover it all.
  JAXGGML_FN void for_padding_of(uint32_t sequence, auto visit) const {
    const TokenRange own = live(sequence);
    const uint32_t end = sequence + 1 == sequences ? count : start_of(sequence + 1);
    if (sequence == 0 && own.first > 0) visit(TokenRange{0, own.first});
    if (end > own.end()) visit(TokenRange{own.end(), end - own.end()});
  }

  struct Place {
    uint32_t sequence, index;
    bool is_live;
  };

  JAXGGML_FN Place place_of(uint32_t token) const {
    if (!is_ragged) {
      const auto [sequence, index] = row.divmod(token);
      return {sequence, index, int32_t(index) < lengths[sequence]};
    }
    uint32_t sequence = 0;
    for (uint32_t end = sequences; end - sequence > 1;) {
      const uint32_t middle = (sequence + end) / 2;
      (start_of(middle) <= token ? sequence : end) = middle;
    }
    const TokenRange own = live(sequence);
    return {sequence, token - own.first, token - own.first < own.count};
  }
};

// A cache's addressing. A *cell* holds all heads of one position, and cells are numbered through
// the whole cache. Without a page table, each sequence has one page, whose id is the sequence's.
struct Pages {
  static constexpr int32_t kNoCell = -1;

  const int32_t* table = nullptr;  // [sequences, per_sequence]
  uint32_t per_sequence = 1;
  uint32_t count = 0;  // In the cache.
  FastDivisor size;

  // Whatever the table has for the position's page. A kernel can ask for this early, and leave
  // `cell_in` until it needs the answer.
  JAXGGML_FN int32_t page_of(uint32_t sequence, uint32_t position) const {
    const uint32_t index = size.divmod(position).quotient;
    return index < per_sequence ? page_at(sequence, index) : -1;
  }

  JAXGGML_FN int32_t page_at(uint32_t sequence, uint32_t index) const {
    return table ? table[sequence * per_sequence + index] : sequence;
  }

  JAXGGML_FN bool has(int32_t page) const { return static_cast<uint32_t>(page) < count; }

  JAXGGML_FN int32_t cell_in(int32_t page, uint32_t position) const {
    return has(page) ? int32_t(page * size.count + size.divmod(position).remainder) : kNoCell;
  }

  // kNoCell if the position is past the capacity, or the id of its page is out of range.
  JAXGGML_FN int32_t cell_of(uint32_t sequence, uint32_t position) const {
    return cell_in(page_of(sequence, position), position);
  }
};

}  // namespace jaxggml
