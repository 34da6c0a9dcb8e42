// The gated linear units that a product can end in.
#pragma once

#include "core/numeric.h"

namespace jaxggml {

enum class GluKind : int32_t {
  kReglu,
  kGeglu,
  kSwiglu,
  kSwigluOai,
  kGegluErf,
  kGegluQuick,
  kSwigluClamp,
  kCount,
};

struct Glu {
  GluKind kind = GluKind::kSwiglu;
  float alpha = 1;
  float limit = 0;

  JAXGGML_FN float operator()(float gate, float up) const {
    apply<1>(&gate, &up);
    return up;
  }

  // Replaces each `up` by its result. The branches are outside the loops, so that the values
  // overlap their latencies. Clamps are comparisons, because fminf and fmaxf would swallow a NaN.
  template <int kCount>
  JAXGGML_FN void apply(const float* gates, float* ups) const {
    const auto each = [&](auto unit) {
      JAXGGML_UNROLL
      for (int i = 0; i < kCount; ++i) ups[i] = unit(gates[i], ups[i]);
    };
    if (kind == GluKind::kReglu) {
      each([](float gate, float up) { return (gate < 0 ? 0 : gate) * up; });
    } else if (kind == GluKind::kGegluErf) {
      each([](float gate, float up) { return 0.5f * gate * (1 + erff(0.70710678f * gate)) * up; });
    } else {
      // The rest are all gate · σ(z), since (1 + tanh z) / 2 is σ(2z).
      const bool oai = kind == GluKind::kSwigluOai, tanh = kind == GluKind::kGeglu;
      const float most = oai || kind == GluKind::kSwigluClamp ? limit : INFINITY;
      const float linear = tanh                           ? 1.59576912f
                           : kind == GluKind::kGegluQuick ? 1.702f
                           : oai                          ? alpha
                                                          : 1;
      each([&](float gate, float up) {
        gate = gate > most ? most : gate;
        up = up > most ? most : up < -most ? -most : up;
        const float z = gate * (tanh ? linear * (1 + 0.044715f * gate * gate) : linear);
        return quotient(gate, 1 + fast_exp(-z)) * (oai ? up + 1 : up);
      });
    }
  }

 private:
  JAXGGML_FN static float fast_exp(float x) {
#ifdef __CUDACC__
    return __expf(x);
#else
    return expf(x);
#endif
  }
};

}  // namespace jaxggml
