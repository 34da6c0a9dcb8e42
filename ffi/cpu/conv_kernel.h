// ssm_conv for some channels of all sequences. Part of kernels.cc.
#pragma once

#include "cpu/float_rows.h"
#include "cpu/recurrent_scratch.h"

namespace jaxggml::cpu::inline JAXGGML_TARGET {

class ConvStrip {
 public:
  ConvStrip(const Convolution& conv, uint32_t first, float* scratch)
      : conv_(conv),
        taps_(conv.taps),
        first_(first),
        count_(conv.channels - first < kConvChannels ? conv.channels - first : kConvChannels),
        weights_{scratch, kConvChannels},
        latest_{weights_[taps_], kConvChannels},
        biases_(latest_[taps_]),
        results_(biases_ + kConvChannels) {
    memset(scratch, 0, conv_scratch_floats(conv) * sizeof(float));
    conv.weight.specialize([&](InputFloats weight) __attribute__((always_inline)) {
      for (int64_t i = 0; i < count_; ++i) {
        for (int tap = 0; tap < taps_; ++tap) weights_[tap][i] = weight[(first + i) * taps_ + tap];
      }
    });
    if (conv.bias.data) widen_row(conv.bias, first, count_, biases_);
  }

  void run(uint32_t sequence) const {
    conv_.layout.for_padding_of(sequence, [&](TokenRange padding) {
      for (uint32_t t = padding.first; t < padding.end(); ++t) clear_row(conv_.out, at(t), count_);
    });
    const TokenRange tokens = conv_.layout.live(sequence);
    const int32_t slot = conv_.slot_of(sequence);
    if (tokens.count == 0) return;

    // `latest_` is a ring of rows.
    int oldest = 0;
    for (int row = 0; row < taps_ - 1; ++row) {
      if (slot == Recurrence::kNoSlot) {
        memset(latest_[row], 0, count_ * sizeof(float));
      } else {
        widen_row(conv_.old_state(), conv_.state_row(slot, row) + first_, count_, latest_[row]);
      }
    }
    for (uint32_t token = tokens.first; token < tokens.end(); ++token, oldest = next(oldest)) {
      widen_row(conv_.x, at(token), count_, latest_[(oldest ? oldest : taps_) - 1]);
      convolve(oldest);
      narrow_row(results_, count_, conv_.out, at(token));
    }
    for (int row = 0; slot != Recurrence::kNoSlot && row < taps_ - 1;
         ++row, oldest = next(oldest)) {
      narrow_row(latest_[oldest], count_, conv_.state, conv_.state_row(slot, row) + first_);
    }
  }

 private:
  static constexpr int kRegisters = 8;

  JAXGGML_FN int64_t at(uint32_t token) const { return int64_t{token} * conv_.channels + first_; }
  JAXGGML_FN int next(int row) const { return row + 1 == taps_ ? 0 : row + 1; }

  JAXGGML_FN void convolve(int oldest) const {
    for (int i = 0; i < count_; i += kRegisters * kWidth) {
      Floats sums[kRegisters];
      JAXGGML_UNROLL
      for (int j = 0; j < kRegisters; ++j) sums[j] = load<Floats>(biases_ + i + j * kWidth);
      for (int tap = 0, row = oldest; tap < taps_; ++tap, row = next(row)) {
        JAXGGML_UNROLL
        for (int j = 0; j < kRegisters; ++j) {
          const int channel = i + j * kWidth;
          sums[j] += load<Floats>(weights_[tap] + channel) * load<Floats>(latest_[row] + channel);
        }
      }
      JAXGGML_UNROLL
      for (int j = 0; j < kRegisters; ++j) {
        store(results_ + i + j * kWidth, conv_.silu ? silu(sums[j]) : sums[j]);
      }
    }
  }

  const Convolution& conv_;
  const int taps_;
  const int64_t first_, count_;
  const Rows<float> weights_, latest_;
  float *const biases_, *const results_;
};

inline void convolve_channels(const Convolution& conv, uint32_t first, float* scratch) {
  const ConvStrip strip(conv, first, scratch);
  for (uint32_t sequence = 0; sequence < conv.layout.sequences; ++sequence) strip.run(sequence);
}

}  // namespace jaxggml::cpu::inline JAXGGML_TARGET
