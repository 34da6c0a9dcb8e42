// Brings the tokens' activations into shared memory. Each thread moves eight values at a time.
#pragma once

#include "cuda/matvec/pass.h"
#include "cuda/scan.cuh"
#include "formats/format.h"

namespace jaxggml::cuda {

// Loads a thread's part of a row, eight values at a time, with the next kDepth loads in flight.
template <int kDepth>
class Eights {
 public:
  Eights() = default;

  // Takes `columns` values from `first` on. Only `aligned` rows, of whole eights, load as vectors.
  JAXGGML_FN Eights(InputFloats x, uint64_t first, uint32_t columns, bool aligned)
      : x_(x), first_(first), columns_(columns), aligned_(aligned) {}

  JAXGGML_FN void start() {
#pragma unroll
    for (int i = 0; i < kDepth; ++i) {
      if (i * 8 * blockDim.x >= columns_) break;
      request(queue_[i], 8 * (i * blockDim.x + threadIdx.x));
    }
  }

  // The oldest eight, which are those at `column`.
  JAXGGML_FN void peek(uint32_t column, float (&values)[8]) const {
    uint32_t words[8];
    memcpy(words, &queue_[0], sizeof words);
    const auto fill = [&](auto value) {
#pragma unroll
      for (int i = 0; i < 8; ++i) values[i] = value(i);
    };
    if (!aligned_) {
      fill([&](int i) { return column + i < columns_ ? x_[first_ + column + i] : 0; });
    } else if (x_.type == FloatType::kF32) {
      fill([&](int i) { return bits_as<float>(words[i]); });
    } else if (x_.type == FloatType::kF16) {
      fill([&](int i) { return half_to_float(words[i / 2] >> i % 2 * 16); });
    } else {
      fill([&](int i) { return bfloat_to_float(words[i / 2] >> i % 2 * 16); });
    }
  }

  JAXGGML_FN void drop(uint32_t column) {
#pragma unroll
    for (int i = 1; i < kDepth; ++i) queue_[i - 1] = queue_[i];
    request(queue_[kDepth - 1], column + kDepth * 8 * blockDim.x);
  }

 private:
  // Eight values as they lie in memory; 16-bit ones fill only the first vector.
  struct Raw {
    uint4 vectors[2];
  };

  JAXGGML_FN void request(Raw& raw, uint32_t column) const {
    if (column >= columns_ || !aligned_) return;
    const bool wide = x_.type == FloatType::kF32;
    const uint4* from = static_cast<const uint4*>(x_.data) + ((first_ + column) / 8 << wide);
    raw.vectors[0] = from[0];
    if (wide) raw.vectors[1] = from[1];
  }

  InputFloats x_;
  uint64_t first_;
  uint32_t columns_;
  bool aligned_;
  Raw queue_[kDepth] = {};
};

// Loads that are issued after the weights' wait microseconds behind them. So the `request`s, which
// come first if they can, ask for as much as registers can hold.
//
// With a norm it stages the activations times the gains. The rest of the norm is one factor, which
// waits for the sums.
template <class Dot>
class Stager {
 public:
  // `first` is where the first token's columns start. Tokens past the last of `count` repeat that.
  JAXGGML_FN Stager(const Product& product, uint64_t first, uint32_t count, uint32_t columns,
                    float* squares)
      : norm_(product.norm),
        columns_(columns),
        squares_(squares),
        gains_(product.norm.gain, 0, columns, whole_eights(product)) {
#pragma unroll
    for (uint32_t token = 0; token < kTokens; ++token) {
      const uint32_t skipped = min(token, count - 1) * product.up.columns;
      x_[token] = {product.x, first + skipped, columns, whole_eights(product)};
    }
  }

  JAXGGML_FN void request_activations() {
#pragma unroll
    for (auto& x : x_) x.start();
  }

  JAXGGML_FN void request_gains() {
    if (norm_.gain.data) gains_.start();
  }

  JAXGGML_FN void finish(typename Dot::Staged* staged, uint32_t token_spans) {
    // Whole warps go round together, so that Dot::stage may shuffle.
    const uint32_t warp_column = __shfl_sync(~0u, 8 * threadIdx.x, 0);
#pragma unroll 1
    for (uint32_t base = 0; base + warp_column < columns_; base += 8 * blockDim.x) {
      const uint32_t column = base + 8 * threadIdx.x;
      float values[kTokens][8];
#pragma unroll
      for (int token = 0; token < kTokens; ++token) x_[token].peek(column, values[token]);
      if (norm_.gain.data) apply_gains(values, column);
      const bool is_last = base + 8 * blockDim.x + warp_column >= columns_;
      if (!is_last) {
        if (norm_.gain.data) gains_.drop(column);
#pragma unroll
        for (auto& x : x_) x.drop(column);
      }
#pragma unroll
      for (int token = 0; token < kTokens; ++token) {
        Dot::stage(values[token], column, column < columns_, staged + token * token_spans);
      }
    }
  }

  // Once all warps have finished.
  JAXGGML_FN float factor(int token) const {
    if (!norm_.gain.data) return 1;
    const uint32_t lane = threadIdx.x % 32;
    const float squares = lane * kSquaredColumns < columns_ ? squares_[32 * token + lane] : 0;
    return norm_.factor(sum_of_lanes(squares), columns_);
  }

 private:
  static constexpr int kTokens = Dot::kTokens;

  JAXGGML_FN static bool whole_eights(const Product& product) {
    return Blocked<typename Dot::Format> || product.up.columns % 8 == 0;
  }

  // A warp's squares go by their columns, so their sum is the same with any number of warps.
  JAXGGML_FN void apply_gains(float (&values)[kTokens][8], uint32_t column) const {
    float gains[8];
    gains_.peek(column, gains);
#pragma unroll
    for (int token = 0; token < kTokens; ++token) {
      float own = 0;
#pragma unroll
      for (int i = 0; i < 8; ++i)
        own = fmaf(values[token][i], values[token][i], own), values[token][i] *= gains[i];
      own = sum_of_lanes(column < columns_ ? own : 0);
      if (threadIdx.x % 32 == 0) squares_[32 * token + column / kSquaredColumns] = own;
    }
  }

  const Norm& norm_;
  const uint32_t columns_;
  float* const squares_;
  Eights<kMostMatvecTokens / kTokens> x_[kTokens];
  Eights<1> gains_;
};

}  // namespace jaxggml::cuda
