// A softmax that all warps of a thread block share. In a turn, each warp scores its own step, and
// then weighs some columns of all the steps' values. So they end with results that need no merge.
//
// Lane 4g + t has row g, and positions or columns 2t and 2t + 1 of every eight.
#pragma once

#include <utility>

#include "cuda/attention/lockstep/tiles.cuh"
#include "cuda/attention/partials.cuh"
#include "cuda/mma_ptx.cuh"

namespace jaxggml::cuda {

template <class Shape>
class SharedSoftmax {
  // A warp weighs 16 of every 128 columns.
  static constexpr uint32_t kWarpsColumns = 16 * kLockstepWarps;
  static constexpr int kStrips =
      ceil_div(std::min(Shape::kColumns, kMostValueColumns), kWarpsColumns);

 public:
  JAXGGML_FN static uint32_t own_row() { return lane() / 4; }

  // Needs the queries and the warp's own keys. Ends with a barrier.
  JAXGGML_FN void score(uint32_t seen) {
    float scores[2][2][4] = {};  // The sums of even and of odd columns do not wait for each other.
    const uint32_t query = address_of(Shape::kQueries, lane() % 8) + lane() / 8 * 16;
    const uint32_t key =
        address_of(Shape::kKeys, warp() * kLockstepStep + lane() % 8) + lane() / 8 * 16;
    if (seen) {
#pragma unroll 8
      for (uint32_t at = 0; at < 2 * Shape::kColumns; at += 64) {
        uint32_t q[4], k[2][4];
        ptx::load_matrices(q, query + at);
        ptx::load_matrices(k[0], key + at);
        ptx::load_matrices(k[1], key + 8 * Shape::kPitch + at);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          multiply(scores[i / 2][i % 2], {q[i / 2 * 2], q[i / 2 * 2 + 1]}, k[i % 2] + i / 2 * 2);
        }
      }
    }
    const float factor = shared().factors[own_row()];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const bool is_seen = seen >> lane() % 4 * 2 >> (i / 2 * 8 + i % 2) & 1;
      x_[i] = is_seen ? factor * (scores[0][i / 2][i % 2] + scores[1][i / 2][i % 2]) : -INFINITY;
    }
    const float peak = max_of_lanes<1, 4>(largest(x_));
    if (lane() % 4 == 0) shared().peaks[own_row()][warp()] = peak;
    __syncthreads();
  }

  // A barrier must follow.
  JAXGGML_FN void share_weights() {
    const auto peaks = reinterpret_cast<const Values<float, 8>*>(shared().peaks)[own_row()];
    const float peak = fmaxf(peak_, fmaxf(largest(peaks.values), largest(peaks.values + 4)));
    const auto weight = [&](float logit) { return fast_exp(logit - Softmax::base(peak)); };
    shared().weights[warp()][lane()] = {pair_of<Shape::kFactors>(weight(x_[0]), weight(x_[1])),
                                        pair_of<Shape::kFactors>(weight(x_[2]), weight(x_[3]))};
    const float kept = weight(std::exchange(peak_, peak));
    total_[0] *= kept;
#pragma unroll
    for (auto& sums : sums_) sums[0] *= kept, sums[1] *= kept;
  }

  // A column of ones beside the values adds up the weights.
  JAXGGML_FN void weigh() {
    if (column_of(0) >= Shape::kColumns) return;
    const uint32_t value = address_of(Shape::kValues, lane() % 16) + lane() / 16 * 16;
    const uint32_t ones[] = {pair_of<Shape::kFactors>(1, 1), pair_of<Shape::kFactors>(1, 1)};
#pragma unroll
    for (uint32_t step = 0; step < Shape::kTurnSteps; ++step) {
      const uint2 weights = shared().weights[step][lane()];
      multiply(total_, weights, ones);
#pragma unroll
      for (int strip = 0; strip < kStrips; ++strip) {
        uint32_t v[4];
        ptx::load_matrices</*kTransposed=*/true>(
            v, value + step * kLockstepStep * Shape::kPitch + 2 * column_of(strip));
        multiply(sums_[2 * strip], weights, v);
        multiply(sums_[2 * strip + 1], weights, v + 2);
      }
    }
  }

  JAXGGML_FN Softmax state() const { return {peak_, total_[0]}; }

  // Stores this lane's part of a row of `columns`.
  JAXGGML_FN void store(OutputFloats row, uint32_t columns, float factor) const {
    row.specialize([&](OutputFloats known) JAXGGML_INLINE {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) {
        if (column_of(i / 2) >= columns) break;
        store_floats<2>(known, column_of(i / 2) + i % 2 * 8 + lane() % 4 * 2,
                        {factor * sums_[i][0], factor * sums_[i][1]});
      }
    });
  }

 private:
  JAXGGML_FN static uint32_t lane() { return threadIdx.x % 32; }
  JAXGGML_FN static uint32_t warp() { return threadIdx.x / 32; }
  JAXGGML_FN static uint32_t column_of(int strip) { return strip * kWarpsColumns + 16 * warp(); }
  JAXGGML_FN static auto& shared() { return shared_at<typename Shape::Shared>(shared_start()); }

  JAXGGML_FN static uint32_t address_of(uint32_t tile, uint32_t row) {
    return shared_start() + tile + row * Shape::kPitch;
  }

  JAXGGML_FN static float largest(const float* x) {
    return fmaxf(fmaxf(x[0], x[1]), fmaxf(x[2], x[3]));
  }

  // The tensor cores take 16 rows, of which the last eight are zero here.
  JAXGGML_FN static void multiply(float (&sums)[4], uint2 left, const uint32_t* right) {
    const uint32_t rows[] = {left.x, 0, left.y, 0};
    ptx::mma<Shape::kFactors>(sums, rows, right);
  }

  float x_[4];  // The logits of the warp's step.
  float peak_ = -INFINITY;
  float total_[4] = {}, sums_[2 * kStrips][4] = {};
};

}  // namespace jaxggml::cuda
