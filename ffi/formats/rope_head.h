// The body of rope_store, for one head. `ThreadGroup` is a warp or one thread, as in core/router.h.
#pragma once

#include "core/hadamard.h"
#include "core/rope_store.h"
#include "formats/list.h"
#include "formats/piece.h"

namespace jaxggml::inline JAXGGML_TARGET {

template <class ThreadGroup>
class RopeHead {
 public:
  // `scratch` holds a head, and is the thread group's own.
  JAXGGML_FN RopeHead(const RopeStore& problem, uint32_t index, float* scratch)
      : problem_(problem), values_(scratch) {
    const auto [token, head] = problem.token_heads.divmod(index);
    const uint32_t queries = problem.heads[0].count, keys = problem.heads[1].count;
    kind_ = (head >= queries) + (head >= queries + keys);
    token_ = token;
    head_ = head - (kind_ > 0 ? queries : 0) - (kind_ > 1 ? keys : 0);
  }

  // Calls `await_heads(head, bytes)` before it reads that part of q, k or v, and before it writes.
  JAXGGML_FN void run(auto await_heads) const {
    const int32_t cell =
        kind_ == RopeStore::kQueries ? Pages::kNoCell : problem_.cell_of(token_, heads().pages);
    float squares = 0;
    heads().rows.x.specialize([&](InputFloats x) { squares = rotate(x, await_heads); });
    const Norm& norm = heads().norm;
    const float factor = heads().hadamard_factor *
                         (norm.gain.data ? norm.factor(ThreadGroup::sum(squares), columns()) : 1);
    ThreadGroup::sync();
    hadamard<ThreadGroup>(values_, columns(), heads().hadamard_width);

    if (kind_ == RopeStore::kQueries) {
      for (uint32_t i = ThreadGroup::rank(); i < columns(); i += ThreadGroup::kSize) {
        problem_.queries_out.store(first() + i, factor * values_[i]);
      }
    } else if (cell != Pages::kNoCell) {
      store(cell * heads().count + head_, factor);
    }
  }

 private:
  static constexpr uint32_t kAtOnce = 2;

  struct Pair {
    uint32_t at[2];
    float gains[2] = {1, 1};
    float cos = 1, sin = 0;
  };

  JAXGGML_FN const Heads& heads() const { return problem_.heads[kind_]; }
  JAXGGML_FN uint32_t columns() const { return heads().rows.columns; }
  JAXGGML_FN int64_t first() const { return int64_t{token_ * heads().count + head_} * columns(); }

  // Columns that are not rotated pair up as neighbours. Those past the end repeat the last.
  JAXGGML_FN Pair pair(uint32_t index, uint64_t angles) const {
    const Rotation& rotation = heads().rotation;
    const uint32_t last = columns() - 1;
    const bool turns = index < rotation.pairs;
    const auto column = [&](uint32_t which) {
      return turns ? rotation.column_of(index, which)
                   : rotation.still_column(2 * (index - rotation.pairs) + which);
    };
    Pair pair{{column(0), column(1)}};
    if (turns) pair.cos = rotation.cos[angles + index], pair.sin = rotation.sin[angles + index];
    if (const auto* gains = static_cast<const float*>(heads().norm.gain.data)) {
      for (int i = 0; i < 2; ++i) pair.gains[i] = gains[std::min(pair.at[i], last)];
    }
    return pair;
  }

  // Leaves the head in the scratch, all but the norm's factor, and gives a part of its squares.
  JAXGGML_FN float rotate(InputFloats x, auto await_heads) const {
    const uint64_t angles = heads().rotation.angles_of(token_);
    float squares = 0;
    for (uint32_t base = 0; 2 * base < columns(); base += kAtOnce * ThreadGroup::kSize) {
      const auto index = [&](uint32_t i) {
        return base + i * ThreadGroup::kSize + ThreadGroup::rank();
      };
      Pair pairs[kAtOnce];
      float read[kAtOnce][2];
      JAXGGML_UNROLL
      for (uint32_t i = 0; i < kAtOnce; ++i) pairs[i] = pair(index(i), angles);
      const uint32_t bytes = bytes_of(x.type);
      await_heads(static_cast<const char*>(x.data) + first() * bytes, columns() * bytes);
      JAXGGML_UNROLL
      for (uint32_t i = 0; i < 2 * kAtOnce; ++i) {
        read[i / 2][i % 2] = x[first() + std::min(pairs[i / 2].at[i % 2], columns() - 1)];
      }
      JAXGGML_UNROLL
      for (uint32_t i = 0; i < kAtOnce; ++i) {
        const Pair& pair = pairs[i];
        const float a = read[i][0] * pair.gains[0], b = read[i][1] * pair.gains[1];
        const bool turns = index(i) < heads().rotation.pairs;
        const float results[] = {turns ? a * pair.cos - b * pair.sin : a,
                                 turns ? a * pair.sin + b * pair.cos : b};
        for (int j = 0; j < 2; ++j) {
          if (pair.at[j] >= columns()) continue;
          values_[pair.at[j]] = results[j];
          squares += read[i][j] * read[i][j];
        }
      }
    }
    return squares;
  }

  // A warp's encoder groups must not diverge, so those without a piece of their own repeat the
  // last.
  JAXGGML_FN void store(uint32_t target, float factor) const {
    const Encoding& cache = heads().rows;
    const Fit fit = heads().hadamard_width > 1 ? Fit::kLeastSquares : Fit::kExtremes;
    visit_format(cache.type, [&]<class F>(F) {
      if constexpr (Encodable<F>) {
        for (uint32_t base = 0; base < cache.pieces.count;
             base += ThreadGroup::kSize / EncoderGroup::kSize) {
          const uint32_t piece =
              std::min(base + ThreadGroup::rank() / EncoderGroup::kSize, cache.pieces.count - 1);
          const int size = size_of_piece<F>(cache, piece);
          Fragment fragment = read_piece(cache, {values_}, 0, piece, size);
          for (float& value : fragment.values) value *= factor;
          write_piece<F>(cache, fragment, target, piece, size, piece_at<F>(cache, target, piece),
                         fit);
        }
      }
    });
  }

  const RopeStore& problem_;
  float* const values_;
  uint32_t kind_, token_, head_;
};

}  // namespace jaxggml::inline JAXGGML_TARGET
