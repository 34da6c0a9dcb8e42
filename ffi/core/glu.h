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

  // Clamps with comparisons, because fminf and fmaxf would swallow a NaN.
  JAXGGML_FN float operator()(float gate, float up) const {
    if (kind == GluKind::kReglu) return (gate < 0 ? 0 : gate) * up;
    if (kind == GluKind::kGegluErf) return 0.5f * gate * (1 + erff(0.70710678f * gate)) * up;
    if (kind == GluKind::kSwigluOai || kind == GluKind::kSwigluClamp) {
      gate = gate > limit ? limit : gate;
      up = up > limit ? limit : up < -limit ? -limit : up;
    }
    if (kind == GluKind::kSwigluOai) up += 1;
    return gate / (1 + expf(-gate * slope(gate))) * up;
  }

 private:
  // The other units are all gate · σ(slope · gate), since (1 + tanh z) / 2 is σ(2z).
  JAXGGML_FN float slope(float gate) const {
    if (kind == GluKind::kGeglu) return 1.59576912f * (1 + 0.044715f * gate * gate);
    return kind == GluKind::kGegluQuick ? 1.702f : kind == GluKind::kSwigluOai ? alpha : 1;
  }
};

}  // namespace jaxggml
