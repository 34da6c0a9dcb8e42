// The two products of the streaming kernel, on the tensor cores or in float32.
//
// Both are transposed, so that the few queries are the narrow operand. Lane 4g + t has rows 2t and
// 2t + 1 of every eight, and of their scores, those at positions g, g + 8 and so on.
#pragma once

#include "cuda/attention/unpack.cuh"
#include "cuda/mma_ptx.cuh"

namespace jaxggml::cuda {

template <int kRowCount, int kColumnCount, int kStepSize, class Unpacked>
struct StreamEngine {
  using Out = Unpacked;
  static constexpr int kTileColumns = kUnpackedValues / kStepSize;
  static constexpr int kRows = kRowCount, kColumns = kColumnCount, kStep = kStepSize;
  static constexpr int kOwnRows = kRows / 4, kOwnPositions = kStep / 8, kOwnColumns = kColumns / 8;
  // As many as there are registers for.
  static constexpr int kWarps = kOwnRows * kOwnColumns <= 32   ? 16
                                : kOwnRows * kOwnColumns <= 64 ? 12
                                                               : 8;
  static constexpr int kKeyColumns = kColumns <= 256 ? 256 : kMostKeyColumns;
  using Scores = float[kOwnRows][kOwnPositions];

  JAXGGML_FN static uint32_t row_of(int own) { return own / 2 * 8 + threadIdx.x % 4 * 2 + own % 2; }
  JAXGGML_FN static uint32_t position_of(int own) { return 8 * own + threadIdx.x % 32 / 4; }

  float sums[kOwnRows][kOwnColumns] = {};
};

// Narrow heads take longer steps, so that a step always unpacks whole tiles.
template <int kRows, int kColumns>
struct TensorEngine : StreamEngine<kRows, kColumns, kColumns <= 64 ? 32 : 16, __nv_bfloat16> {
  using Base = TensorEngine::StreamEngine;
  using Base::kStep, Base::sums, Base::kTileColumns, typename Base::Scores;

  JAXGGML_FN static uint32_t column_of(int own) { return Base::position_of(own); }

  // Adds the products over a tile's columns, which start at `first`.
  JAXGGML_FN static void score(Scores& scores, const auto& keys, Tile queries, uint32_t first) {
    const uint32_t lane = threadIdx.x % 32;
    queries.address += lane % 8 * queries.pitch + lane / 8 * 16;
    if (kStep == 16 && keys.has_fragments()) {
      const Fragments fragments = keys.fragments(first);
      Scores fresh = {};
      keys.is_half() ? score_as<Factors::kHalf>(fresh, fragments, queries)
                     : score_as<Factors::kBfloat>(fresh, fragments, queries);
#pragma unroll
      for (int i = 0; i < Base::kOwnPositions; ++i) {
        const float factor = keys.factor_of(Base::position_of(i), first);
#pragma unroll
        for (int r = 0; r < Base::kOwnRows; ++r) scores[r][i] += factor * fresh[r][i];
      }
    } else {
      const Tile tile = keys.tile(first);
      keys.is_half() ? score_as<Factors::kHalf>(scores, tile, queries, keys.columns_from(first))
                     : score_as<Factors::kBfloat>(scores, tile, queries, keys.columns_from(first));
    }
  }

  // Adds to the sums from column `first` on.
  JAXGGML_FN void weigh(const Scores& weights, Tile values, int first, bool half) {
    half ? weigh_as<Factors::kHalf>(weights, values, first)
         : weigh_as<Factors::kBfloat>(weights, values, first);
  }

 private:
  // For rows 2 · pair and 2 · pair + 1, and own positions or columns `at` and `at + 1`.
  template <Factors kFactors, int kCount>
  JAXGGML_FN static void multiply(float (&to)[Base::kOwnRows][kCount], int pair, int at,
                                  const uint32_t* wide, const uint32_t* narrow) {
    float *even = to[2 * pair] + at, *odd = to[2 * pair + 1] + at;
    float d[] = {even[0], odd[0], even[1], odd[1]};
    ptx::mma<kFactors>(d, wide, narrow);
    even[0] = d[0], odd[0] = d[1], even[1] = d[2], odd[1] = d[3];
  }

  template <Factors kFactors>
  JAXGGML_FN static void score_as(Scores& scores, const Fragments& keys, Tile queries) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int pair = 0; pair < kRows / 8; ++pair) {
        uint32_t q[4];
        ptx::load_matrices(q, queries.address + 8 * pair * queries.pitch + 64 * i);
        multiply<kFactors>(scores, pair, 0, keys.words + 8 * i, q);
        multiply<kFactors>(scores, pair, 0, keys.words + 8 * i + 4, q + 2);
      }
    }
  }

  template <Factors kFactors>
  JAXGGML_FN static void score_as(Scores& scores, Tile keys, Tile queries, uint32_t columns) {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t key = keys.address + lane % 16 * keys.pitch + lane / 16 * 16;
    // Takes 32 columns, or with one half, 16.
    const auto add = [&](uint32_t column, int halves) {
      uint32_t q[kRows / 8][4], k[4];
#pragma unroll
      for (int pair = 0; pair < kRows / 8; ++pair) {
        ptx::load_matrices(q[pair], queries.address + 8 * pair * queries.pitch + 2 * column);
      }
#pragma unroll
      for (int i = 0; i < halves * kStep / 16; ++i) {
        const int half = i / (kStep / 16), group = i % (kStep / 16);
        ptx::load_matrices(k, key + 16 * group * keys.pitch + 2 * column + 32 * half);
#pragma unroll
        for (int pair = 0; pair < kRows / 8; ++pair) {
          multiply<kFactors>(scores, pair, 2 * group, k, q[pair] + 2 * half);
        }
      }
    };
    if (columns == kTileColumns) [[likely]] {
#pragma unroll
      for (uint32_t column = 0; column < kTileColumns; column += 32) add(column, 2);
    } else {
#pragma unroll 1
      for (uint32_t column = 0; column < columns; column += 16) add(column, 1);
    }
  }

  template <Factors kFactors>
  JAXGGML_FN void weigh_as(const Scores& weights, Tile values, int first) {
    const uint32_t lane = threadIdx.x % 32;
    const uint32_t value =
        values.address + (lane / 16 * 8 + lane % 8) * values.pitch + lane / 8 % 2 * 16;
#pragma unroll
    for (int group = 0; group < kStep / 16; ++group) {
      uint32_t p[kRows / 8][2], v[4];
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) {
        const float even = weights[i & ~1][2 * group + i % 2],
                    odd = weights[i | 1][2 * group + i % 2];
        p[i / 2][i % 2] = ptx::transpose(kFactors == Factors::kHalf ? half_pair(even, odd)
                                                                    : bfloat_pair(even, odd));
      }
#pragma unroll
      for (int column = 0; column < kTileColumns; column += 16) {
        ptx::load_matrices</*kTransposed=*/true>(v, value + 16 * group * values.pitch + 2 * column);
#pragma unroll
        for (int pair = 0; pair < kRows / 8; ++pair) {
          multiply<kFactors>(sums, pair, (first + column) / 8, v, p[pair]);
        }
      }
    }
  }
};

template <int kColumns>
struct ExactEngine : StreamEngine<8, kColumns, 16, float> {
  using Base = ExactEngine::StreamEngine;
  using Base::sums, Base::kTileColumns, typename Base::Scores;

  JAXGGML_FN static uint32_t column_of(int own) {
    return own / 4 * 32 + threadIdx.x % 32 / 4 * 4 + own % 4;
  }

  JAXGGML_FN static void score(Scores& scores, const auto& reader, Tile queries, uint32_t first) {
    const Tile keys = reader.tile(first);
    const uint32_t columns = reader.columns_from(first);
#pragma unroll 4
    for (uint32_t column = 0; column < columns; column += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const auto q = four(queries, Base::row_of(i / 2), column);
        const auto k = four(keys, Base::position_of(i % 2), column);
#pragma unroll
        for (int j = 0; j < 4; ++j) scores[i / 2][i % 2] += q[j] * k[j];
      }
    }
  }

  JAXGGML_FN void weigh(const Scores& weights, Tile values, int first, bool) {
#pragma unroll 2
    for (uint32_t position = 0; position < Base::kStep; ++position) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float weight = __shfl_sync(~0u, position < 8 ? weights[row][0] : weights[row][1],
                                         position % 8 * 4 + threadIdx.x % 4);
#pragma unroll
        for (int i = 0; i < kTileColumns / 8; ++i) {
          sums[row][first / 8 + i] += weight * four(values, position, column_of(i & ~3))[i % 4];
        }
      }
    }
  }

 private:
  JAXGGML_FN static Values<float, 4> four(Tile tile, uint32_t row, uint32_t column) {
    return bits_as<Values<float, 4>>(
        shared_at<float4>(tile.address + row * tile.pitch + 4 * column));
  }
};

}  // namespace jaxggml::cuda
