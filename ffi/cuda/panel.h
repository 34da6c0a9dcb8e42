// The tensor cores read matrices of 16-bit floats in *panels* of 64 columns. A panel's rows follow
// each other, each with its 16-byte chunks swizzled.
#pragma once

#include <stdint.h>

namespace jaxggml::cuda {

inline constexpr uint32_t kPanelColumns = 64;
inline constexpr uint32_t kPanelRowBytes = 128;

}  // namespace jaxggml::cuda
