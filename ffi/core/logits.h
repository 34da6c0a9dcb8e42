// What soft_max and flash_attn both do to logits.
#pragma once

#include "core/numeric.h"

namespace jaxggml {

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

}  // namespace jaxggml
