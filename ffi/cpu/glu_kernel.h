// Applies the gated linear unit to the sums of a band of rows. Part of kernels.cc.
#pragma once

#include "core/glu.h"
#include "cpu/float_math.h"
#include "cpu/kernels.h"

namespace jaxggml::cpu::inline JAXGGML_TARGET {

// Scalar exponentials cost as much as a short row's products, so SwiGLU has a vector version.
__attribute__((flatten)) inline void apply_glu(const Glu& glu, const BandSums& gates,
                                               BandSums& ups) {
  if (glu.kind != GluKind::kSwiglu) return glu.apply<kBandRows>(gates, ups);
  for (int i = 0; i < kBandRows; i += kWidth) {
    store(ups + i, silu(load<Floats>(gates + i)) * load<Floats>(ups + i));
  }
}

}  // namespace jaxggml::cpu::inline JAXGGML_TARGET
