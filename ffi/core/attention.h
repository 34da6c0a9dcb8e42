// Describes a flash_attn call, and defines its logits and results for both CPU and CUDA.
#pragma once

#include <algorithm>

#include "core/hadamard.h"
#include "core/problems.h"
#include "core/sequences.h"

namespace jaxggml {

// The ggml ids of the types that a cache may have.
inline constexpr int32_t kCacheTypes[] = {0, 1, 30, 43, 8, 7, 6, 3, 2, 20};

constexpr bool is_cache_type(int32_t type) { return std::ranges::count(kCacheTypes, type); }

inline constexpr uint32_t kMostKeyColumns = 576;
inline constexpr uint32_t kMostValueColumns = 512;
inline constexpr int32_t kMostPositions = 1 << 30;  // Also the limit on tokens.

struct AttentionSize {
  uint32_t sequences, tokens, capacity, heads, kv_heads, key_columns, value_columns;
  bool ragged;  // Then `tokens` counts those of all sequences.
  bool latent;  // Whether the values are the keys' first columns.

  constexpr uint32_t group() const { return heads / kv_heads; }
};

// Positions in the cache. If there are none, `end` is `first`.
struct Extent {
  int32_t first, end;

  JAXGGML_FN bool has(int32_t position) const { return position >= first && position < end; }
};

// What the tokens of one sequence can see, before the mask and the bias.
struct Window {
  int32_t first, end;  // For token 0, in a cache without bounds.
  int32_t length, tokens;

  // What any of the tokens from `from` to `last` sees.
  JAXGGML_FN Extent seen_by(int32_t from, int32_t last) const {
    const int32_t live = std::min(last, tokens - 1);
    const int32_t start = std::min(std::max(first + from, 0), length);
    return {start, live < from ? start : std::min(std::max(end + live, start), length)};
  }
};

struct Query {
  uint32_t sequence, token, head;
  uint32_t start;  // Of the sequence's tokens if they are ragged, or else 0.
};

// Of an array that broadcasts to [sequences, heads, tokens, capacity].
struct LogitStrides {
  int64_t sequence = 0, head = 0, token = 0;
  uint32_t last_position = 0;  // A row's last entry, which later positions reuse.

  JAXGGML_FN int64_t row_of(Query query) const {
    return query.sequence * sequence + query.head * head + (query.start + query.token) * token;
  }
};

// ALiBi's slopes, as in ggml: a geometric series over the first power of two of the heads, and for
// the other heads, the values between its terms.
class Slopes {
 public:
  Slopes() = default;
  Slopes(float max_bias, uint32_t heads)
      : series_(std::bit_floor(heads)), log2_ratio_(-max_bias / series_) {}

  JAXGGML_FN float operator[](uint32_t head) const {
    return exp2f(log2_ratio_ * (head < series_ ? head + 1 : head - series_ + 0.5f));
  }

 private:
  uint32_t series_ = 1;
  float log2_ratio_ = 0;
};

struct Attention : AttentionSize {
  InputFloats q;  // [sequences, tokens, heads, key_columns]; if ragged, without the first axis.
  // A matrix for each cell, with a row for each head. If latent, `v` is `k`, and has more columns
  // than `value_columns`.
  Stack k, v;
  OutputFloats out;
  float* logsumexp = nullptr;  // Optional: the log of each softmax's denominator.

  Pages pages;  // A position that has no cell is hidden.
  TokenLayout layout;
  PerSequence q_offsets, kv_lengths;
  int64_t reach_back = 0, reach_ahead = 0;  // How far from its own position a query sees.

  const uint8_t* mask = nullptr;
  InputFloats bias;
  LogitStrides mask_strides, bias_strides;
  InputFloats sinks;
  uint32_t sink_stride = 0;  // From one sequence's sinks to the next's; 0 if all share them.
  Slopes slopes;
  bool distance_bias = false;  // ALiBi without a `bias`.
  float scale = 1;
  float softcap = 0, per_softcap = 0;
  bool exact = false;
  bool hadamard = false;  // Whether the values are transformed, so that the results must be too.

  // In a row, these include the padding past its length, which sees nothing.
  JAXGGML_FN uint32_t tokens_of(uint32_t sequence) const {
    return ragged ? layout.live(sequence).count : tokens;
  }

  JAXGGML_FN Query query_of(uint32_t sequence, uint32_t token, uint32_t head) const {
    return {sequence, token, head, ragged ? layout.start_of(sequence) : 0};
  }

  // Where the query is in `q`, `out` and `logsumexp`.
  JAXGGML_FN int64_t row_of(Query query) const {
    const uint32_t start = ragged ? query.start : query.sequence * tokens;
    return int64_t{start + query.token} * heads + query.head;
  }

  JAXGGML_FN Window window_of(uint32_t sequence) const {
    const int64_t offset = q_offsets[sequence];
    const auto bounded = [](int64_t position) {
      return int32_t(std::clamp<int64_t>(position, -kMostPositions, +kMostPositions));
    };
    return {bounded(offset - reach_back), bounded(offset + reach_ahead + 1),
            std::clamp<int32_t>(kv_lengths[sequence], 0, capacity),
            std::max(layout.lengths[sequence], 0)};
  }

  JAXGGML_FN bool adjusts_logits() const { return mask || bias.data || distance_bias || softcap; }
};

// The state of a softmax over some positions: `sum` adds up exp(logit - peak).
struct Softmax {
  float peak = -INFINITY;
  float sum = 0;

  // What to subtract from logits: minus infinity would give NaN where all are hidden.
  JAXGGML_FN static float base(float peak) { return peak == -INFINITY ? 0 : peak; }

  // Ends a softmax over all positions. Returns the factor for its weighted sum of values.
  JAXGGML_FN float finish(const Attention& attention, Query query, bool store_logsumexp) const {
    float top = base(peak), own = 1, total = sum;
    if (attention.sinks.data) {
      const float sink = attention.sinks[query.sequence * attention.sink_stride + query.head];
      top = base(fmaxf(peak, sink));
      own = expf(peak - top);
      total = sum * own + expf(sink - top);
    }
    if (store_logsumexp && attention.logsumexp) {
      attention.logsumexp[attention.row_of(query)] = top + logf(total);
    }
    return sum == 0 ? 0 : quotient(own, total);
  }
};

}  // namespace jaxggml
