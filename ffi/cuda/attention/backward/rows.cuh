// A warp's 16 rows of a tile in attention's backward pass. For a tile of keys, P and dS are
// transposed, so that both sides run the same products.
#pragma once

#include "cuda/attention/backward/tile.cuh"
#include "cuda/ring.cuh"
#include "cuda/row_chunks.cuh"
#include "cuda/shared.cuh"
#include "cuda/tile_products.cuh"

namespace jaxggml::cuda {

// The gradients that a thread block sums.
enum class Role { kQueries, kKeys, kValues, kKeysAndValues };

template <class Shape, Role kRole>
class BackwardRows {
 public:
  static constexpr bool kOfQueries = kRole == Role::kQueries;
  static constexpr uint32_t kStep = Shape::step(kOfQueries), kColumns = Shape::kColumns;
  using Tile = BackwardTile<kOfQueries, Shape::kRows, kStep>;

  JAXGGML_FN BackwardRows(const BackwardPass& pass, const Tile& tile, uint32_t warp)
      : pass_(pass), tile_(tile), warp_(warp) {
    if constexpr (kOfQueries) {
      const uint64_t first = pass.queries.first_row(tile.sequence, tile.head);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        bases_[i] = pass.bases[first + row(i)], deltas_[i] = pass.deltas[first + row(i)];
      }
    }
  }

  JAXGGML_FN void enter(const Sight<kOfQueries>& sight) {
#pragma unroll
    for (int i = 0; i < 2; ++i) extents_[i] = sight.of(row(i), row(i));
  }

  // `ring` is at the step's slot.
  JAXGGML_FN void add(const BackwardStep& step, const Ring& ring) {
    using Own = SwizzledTile<Shape::kRows>;
    using Other = SwizzledTile<kStep>;
    const uint32_t slot = shared_start() + ring.offset();
    const Other first{slot}, second{slot + 2 * kStep * kColumns};
    const uint32_t statistics = shared_start() + pass_.statistics + ring.slot() * 8 * kStep;
    const Hidden hidden = hidden_in(step);

    float scores[kScores], slopes[kScores];
    uint32_t weights[kScores / 2], logit_slopes[kScores / 2];
    ring.wait_until_full();
    Products::template start_transposed<kColumns>(scores, Own{shared_start()}, warp_, first);
    if constexpr (kSumsSlopes) {
      const Own own_second{shared_start() + 2 * Shape::kRows * kColumns};
      Products::template start_transposed<kColumns>(slopes, own_second, warp_, second);
    }
    Products::template finish<kSumsSlopes>(scores);

    if (pass_.attention.softcap) [[unlikely]] {
      weigh</*kCaps=*/true, /*kHides=*/true>(scores, weights, statistics, hidden);
    } else if (__any_sync(~0u, hidden != 0)) {
      weigh</*kCaps=*/false, /*kHides=*/true>(scores, weights, statistics, hidden);
    } else {
      weigh</*kCaps=*/false, /*kHides=*/false>(scores, weights, statistics, hidden);
    }
    if constexpr (kSumsValues) Products::start(value_sums_, weights, second);

    if constexpr (kSumsSlopes) {
      Products::template finish<kSumsValues>(slopes);
#pragma unroll
      for (int i = 0; i < kScores; i += 2) {
        const float2 delta = statistic(deltas_, statistics + 4 * kStep, i);
        logit_slopes[i / 2] = bfloat_pair(scores[i] * (slopes[i] - delta.x),
                                          scores[i + 1] * (slopes[i + 1] - delta.y));
      }
      Products::start(sums_, logit_slopes, first);
      Products::template finish<0>(sums_, logit_slopes);
    }
    if constexpr (kSumsValues) Products::template finish<0>(value_sums_, weights);
  }

  JAXGGML_FN void store() const {
    const Attention& a = pass_.attention;
    if constexpr (kSumsSlopes) {
      store(kOfQueries ? pass_.dq : pass_.key_sums, sums_, a.key_columns, a.scale);
    }
    if constexpr (kSumsValues) store(pass_.value_sums, value_sums_, a.value_columns, 1);
  }

 private:
  using Products = TileProducts<Shape::kWgmma>;
  static constexpr bool kSumsSlopes = kRole != Role::kValues;
  static constexpr bool kSumsValues = kRole == Role::kValues || kRole == Role::kKeysAndValues;
  static constexpr int kScores = kStep / 2;
  using Hidden = std::conditional_t<(kScores > 32), uint64_t, uint32_t>;  // A bit for each score.

  // A thread has two rows. Its score i is in row `i / 2 % 2`, and in this column of the step.
  JAXGGML_FN int32_t row(int i) const {
    return tile_.first + 16 * warp_ + threadIdx.x % 32 / 4 + 8 * i;
  }
  JAXGGML_FN static int32_t column(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

  // For scores i and i + 1. A query's are in registers, and a step's come with it.
  JAXGGML_FN static float2 statistic(const float (&own)[2], uint32_t of_step, int i) {
    if constexpr (kOfQueries) return {own[i / 2 % 2], own[i / 2 % 2]};
    return shared_at<float2>(of_step + 4 * column(i));
  }

  JAXGGML_FN Hidden hidden_in(const BackwardStep& step) const {
    const Attention& a = pass_.attention;
    Hidden hidden = 0;
    const int32_t first = max(extents_[0].first, extents_[1].first);
    const int32_t end = min(extents_[0].end, extents_[1].end);
    if (step.first < first || step.first + int32_t{kStep} > end) [[unlikely]] {
      // The bits of this row's scores in the columns below `limit`.
      const auto before = [&](int32_t limit, int own_row) {
        const int32_t left = min(max(limit - step.first - column(0), 0), int32_t{kStep});
        const int32_t bits = left / 8 * 4 + (left % 8 ? 2 * own_row + min(left % 8, 2) : 0);
        return bits < 8 * int32_t{sizeof(Hidden)} ? (Hidden{1} << bits) - 1 : ~Hidden{0};
      };
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const Hidden of_row = Hidden(0x3333'3333'3333'3333) << 2 * i;
        hidden |= of_row & (before(extents_[i].first, i) | ~before(extents_[i].end, i));
      }
    }
    if (a.mask) [[unlikely]] {
      const Hidden outside = hidden;
#pragma unroll 8
      for (int i = 0; i < kScores; ++i) {
        const uint32_t own = row(i / 2 % 2), other = step.first + column(i);
        const Query query{tile_.sequence, kOfQueries ? own : other,
                          kOfQueries ? tile_.head : step.head};
        const int64_t at = a.mask_strides.row_of(query) +
                           min(kOfQueries ? other : own, a.mask_strides.last_position);
        hidden |= Hidden{!a.mask[outside >> i & 1 ? 0 : at]} << i;
      }
    }
    return hidden;
  }

  // Turns the dot products into P. With a softcap, `scores` also takes the cap's derivative.
  template <bool kCaps, bool kHides>
  JAXGGML_FN void weigh(float (&scores)[kScores], uint32_t (&weights)[kScores / 2],
                        uint32_t statistics, Hidden hidden) const {
    const Attention& a = pass_.attention;
    const float factor = kLog2E * (kCaps ? a.softcap : a.scale);
#pragma unroll
    for (int i = 0; i < kScores; i += 2) {
      const float2 bases = statistic(bases_, statistics, i);
      float pair[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float x = kCaps ? fast_tanh(scores[i + j] * a.scale * a.per_softcap) : scores[i + j];
        pair[j] = fast_exp2(x * factor - (j ? bases.y : bases.x));
        if (kHides && hidden >> (i + j) & 1) pair[j] = 0;
        scores[i + j] = kCaps ? pair[j] * (1 - x * x) : pair[j];
      }
      weights[i / 2] = bfloat_pair(pair[0], pair[1]);
    }
  }

  JAXGGML_FN void store(OutputFloats out, const float (&sums)[kColumns / 2], uint32_t columns,
                        float factor) const {
    const Attention& a = pass_.attention;
    const uint32_t rows = kOfQueries ? a.tokens : a.capacity;
    out.specialize([&](OutputFloats known) JAXGGML_INLINE {
#pragma unroll
      for (int own = 0; own < 2; ++own) {
        if (uint32_t(row(own)) >= rows) continue;
        uint64_t at = uint64_t{tile_.sequence * rows + row(own)} * Tile::own(pass_).heads.count;
        at = (at + tile_.head) * (kOfQueries ? 1 : pass_.splits) + tile_.split;
#pragma unroll
        for (int i = 2 * own; i < kColumns / 2; i += 4) {
          store_chunk<2>(known, at, column(i), columns, {factor * sums[i], factor * sums[i + 1]});
        }
      }
    });
  }

  const BackwardPass& pass_;
  const Tile& tile_;
  const uint32_t warp_;
  Extent extents_[2];
  float bases_[2], deltas_[2];
  float sums_[kColumns / 2] = {};  // dq or dk.
  float value_sums_[kColumns / 2] = {};
};

}  // namespace jaxggml::cuda
