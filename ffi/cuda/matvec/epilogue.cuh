// Adds up the sums of a slice's spans, and turns them into results.
#pragma once

#include "cuda/matvec/slice.cuh"
#include "cuda/matvec/stager.cuh"

namespace jaxggml::cuda {

// One row of one token.
template <int kTokens>
class RowResult {
 public:
  // `number` counts by half, then by pair, then by token, as the sums do.
  JAXGGML_FN RowResult(const MatvecPass& pass, const Slice& slice, Batch batch, uint32_t number)
      : pass_(&pass), token_(number % kTokens) {
    const uint32_t place = number / kTokens, half = place >= slice.pairs,
                   rows = pass.product.up.rows;
    row_ = slice.row_of(pass, place - half * slice.pairs, half);
    // Of an odd count of rows, the middle one is in both halves.
    exists_ = place < 2 * slice.pairs && token_ < batch.count &&
              (!half || row_ >= rows - pass.second_half);
    index_ = uint64_t{batch.first + token_} * rows + row_;
    sums_offset_ = (place * pass.row_sums * kTokens + token_) * sizeof(float);
  }

  // A kernel calls these two for its first results before it multiplies, so that no load waits long
  // at the end.
  JAXGGML_FN Residual::Bits residual() const {
    return exists_ ? pass_->product.residual.at(index_) : Residual::Bits{};
  }

  JAXGGML_FN void prefetch_terms(int32_t matrix) const {
#pragma unroll 1
    for (uint32_t i = 0; i < 2 && exists_; ++i) {
      const Stack& stack = i ? pass_->product.gate : pass_->product.up;
      if (stack.scale.data) ptx::prefetch_to_l1(stack.scale.at(matrix, row_));
      if (stack.bias.data)
        ptx::prefetch_to_l1(stack.bias.from(int64_t{matrix} * stack.pitch_rows + row_).data);
    }
  }

  JAXGGML_FN void store_zero() const {
    if (exists_) pass_->product.out.store(index_, 0);
  }

  JAXGGML_FN void store(int32_t matrix, Residual::Bits residual, const uint8_t* shared) const {
    if (!exists_) return;
    const Product& product = pass_->product;
    float sums[2] = {};
    add_spans(shared, sums);
    if (pass_->has_other_passes) [[unlikely]] {
      if (!join_other_passes(sums)) return;
    }
    if (pass_->has_terms) [[unlikely]] {
      const RowTerms up = product.up.terms(matrix, row_), gate = product.gate.terms(matrix, row_);
      sums[0] = up(sums[0]), sums[1] = gate(sums[1]);
    }
    float result = sums[0];
    if (pass_->has_glu) {
      const float gate = product.gate.data ? sums[1] : result;
      result = product.glu(gate, product.activation == Activation::kPlain ? 1 : result);
    }
    product.out.store(index_, product.residual.add(residual, result));
  }

 private:
  // Up's and the gate's.
  JAXGGML_FN void add_spans(const uint8_t* shared, float (&sums)[2]) const {
    const float factor = reinterpret_cast<const MatvecHead*>(shared)->norm_factors[token_];
    const auto first = [&](int which) {
      return reinterpret_cast<const float*>(shared + pass_->sums_offsets[which] + sums_offset_);
    };
    const float* next[] = {first(0), first(1)};
    int32_t left = pass_->row_sums;
    // Reading past a row's sums is harmless, and quicker than branching.
#pragma unroll 1
    do {
#pragma unroll
      for (int i = 0; i < 2 * kSumsAtOnce; ++i) {
        const float own = next[i % 2][i / 2 * kTokens];
        sums[i % 2] += i / 2 < left ? own : 0;
      }
      next[0] += kSumsAtOnce * kTokens, next[1] += kSumsAtOnce * kTokens, left -= kSumsAtOnce;
    } while (left > 0);
    sums[0] = __fmul_rn(sums[0], factor), sums[1] = __fmul_rn(sums[1], factor);
  }

  // Whether this is the last.
  JAXGGML_FN bool join_other_passes(float (&sums)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (pass_->matrices == 1 && pass_->weights[0].is_gate != i) sums[i] = 0;
      if (pass_->earlier_sums[i]) sums[i] += pass_->earlier_sums[i][index_];
      if (pass_->sums_out[i]) pass_->sums_out[i][index_] = sums[i];
    }
    return !pass_->sums_out[0] && !pass_->sums_out[1];
  }

  const MatvecPass* pass_;
  uint32_t token_;
  bool exists_;
  uint32_t row_;
  uint64_t index_;
  uint32_t sums_offset_;
};

}  // namespace jaxggml::cuda
