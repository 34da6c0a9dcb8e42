#pragma once

#include "core/attention.h"
#include "core/soft_max.h"

namespace jaxggml::cuda {

// Turns one query's scaled dot products into logits. What the mask or the bias hides gets minus
// infinity, whatever its product was.
class LogitRule {
 public:
  JAXGGML_FN LogitRule(const Attention& attention, Query query)
      : mask_row_(attention.mask_strides.row_of(query)),
        bias_row_(attention.bias_strides.row_of(query)),
        own_position_(std::clamp<int64_t>(
            int64_t{attention.q_offsets[query.sequence]} + query.token, -kFarthest, +kFarthest)),
        slope_(attention.slopes[query.head]) {}

  // Each step covers all the products, so that its loads overlap.
  template <int kCount>
  JAXGGML_FN void apply(const Attention& a, float (&x)[kCount], auto position) const {
    const auto each = [&](auto step) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) x[i] = step(x[i], position(i));
    };
    if (a.softcap) {
      each([&](float logit, int32_t) { return a.softcap * tanhf(logit * a.per_softcap); });
    }
    if (a.distance_bias) {
      each([&](float logit, int32_t at) { return logit - slope_ * fabsf(own_position_ - at); });
    }
    if (a.bias.data) {
      a.bias.specialize([&](InputFloats all) {
        const InputFloats biases{
            static_cast<const char*>(all.data) + bias_row_ * bytes_of(all.type), all.type};
        each([&](float logit, int32_t at) {
          return biased(logit, slope_,
                        biases[std::min<uint32_t>(at, a.bias_strides.last_position)]);
        });
      });
    }
    if (a.mask) {
      const uint8_t* mask = a.mask + mask_row_;
      each([&](float logit, int32_t at) {
        return mask[std::min<uint32_t>(at, a.mask_strides.last_position)] ? logit : -INFINITY;
      });
    }
  }

 private:
  static constexpr int32_t kFarthest = kMostPositions - 1;  // So that distances fit 32 bits.

  int64_t mask_row_, bias_row_;
  int32_t own_position_;
  float slope_;
};

}  // namespace jaxggml::cuda
