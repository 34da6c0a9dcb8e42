// Chooses a product's kernels, and runs them on one band: up to 32 consecutive rows of a matrix.
#pragma once

#include <cstring>
#include <span>

#include "cpu/activations.h"

namespace jaxggml::cpu {

// Few enough that a batch's activations stay in the L2 cache.
inline constexpr int kBatchJobs = 128;

// Up to this many tokens, each token's result is bit for bit what it would be on its own.
inline constexpr uint32_t kMostDotTokens = 8;
// With fewer jobs to a matrix, a panel takes longer to unpack than it saves.
inline constexpr uint32_t kFewestPanelJobs = 6;

// Depends only on the shapes, so that a token's result never depends on other tokens' experts.
inline bool suits_panels(const Product& product) {
  const uint32_t tokens =
      product.ids ? product.jobs / product.set_size.count : product.set_size.count;
  return tokens > kMostDotTokens && product.jobs / kFewestPanelJobs >= uint32_t(product.up.count);
}

// Jobs that use the same matrix.
struct Batch {
  int32_t matrix;
  std::span<const uint32_t> jobs;
};

// A stack with the kernels that multiply it.
struct Operand {
  const Stack& stack;
  FormatKernels format;
  bool by_panels;
  BandKernel<RoundedSpan> by_rounded = nullptr;  // Without it, the activations stay floats.

  Operand(const Stack& stack, const Product& product, const Kernels& kernels)
      : stack(stack), format(kernels.of_format(stack.type)), by_panels(suits_panels(product)) {
    if (!product.exact) by_rounded = by_panels ? format.multiply_panels : format.dot_rounded;
  }
};

// Multiplies the bands of one operand by the activations of one batch.
class BandMultiplier {
 public:
  BandMultiplier(const Operand& operand, const Batch& batch, const Product& product,
                 const Activations& x, const Kernels& kernels, float* scratch)
      : operand_(operand), batch_(batch), kernels_(kernels), scratch_(scratch) {
    for (size_t i = 0; i < batch.jobs.size(); ++i) {
      const int64_t input = product.input_of(batch.jobs[i]);
      if (operand.by_rounded) {
        rounded_[i] = x.rounded(input);
      } else {
        floats_[i] = x.floats(input);
      }
    }
  }

  // Writes each job's scaled and biased sums for `rows` rows from `first`.
  void operator()(int32_t first, int rows, BandSums* sums) const {
    const Stack& stack = operand_.stack;
    const int jobs = batch_.jobs.size();
    std::memset(sums, 0, jobs * sizeof *sums);
    if (batch_.matrix < 0) return;

    const Band band{stack.row(batch_.matrix, first), stack.row_bytes, stack.columns, rows};
    const float* tiles = stack.scale.tiles_of_row(batch_.matrix, first);
    if (operand_.by_rounded) {
      operand_.by_rounded(band, rounded_, jobs, sums);
    } else if (operand_.by_panels) {
      kernels_.multiply_float_panels(band, operand_.format.decode, tiles, floats_, jobs, sums);
    } else if (operand_.format.dot_floats && !tiles) {
      operand_.format.dot_floats(band, floats_, jobs, sums);
    } else {
      for (int row = 0; row < rows; ++row) multiply_decoded(first, row, sums);
    }
    if (!stack.scale.data && !stack.bias.data) return;
    RowTerms terms[kBandRows];
    for (int row = 0; row < rows; ++row) terms[row] = stack.terms(batch_.matrix, first + row);
    for (int job = 0; job < jobs; ++job) {
      for (int row = 0; row < rows; ++row) sums[job][row] = terms[row](sums[job][row]);
    }
  }

 private:
  void multiply_decoded(int32_t first, int row, BandSums* sums) const {
    const Stack& stack = operand_.stack;
    operand_.format.decode(stack.row(batch_.matrix, first + row), stack.columns, scratch_);
    if (const float* tiles = stack.scale.tiles_of_row(batch_.matrix, first + row)) {
      for (int32_t i = 0; i < stack.columns; ++i) scratch_[i] *= tiles[i >> kScaleTileLog2];
    }
    const Band decoded{reinterpret_cast<const uint8_t*>(scratch_), 0, stack.columns, 1};
    BandSums products[kBatchJobs];
    kernels_.dot_decoded(decoded, floats_, batch_.jobs.size(), products);
    for (size_t job = 0; job < batch_.jobs.size(); ++job) sums[job][row] = products[job][0];
  }

  const Operand& operand_;
  const Batch& batch_;
  const Kernels& kernels_;
  float* scratch_;
  const RoundedSpan* rounded_[kBatchJobs];
  const float* floats_[kBatchJobs];
};

}  // namespace jaxggml::cpu
