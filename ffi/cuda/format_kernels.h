// The kernels that exist once per format. Each format is compiled on its own, in parallel.
#pragma once

#include "cuda/matmul/pass.h"

namespace jaxggml::cuda {

inline constexpr int kDecodeThreads = 256;

struct FormatKernels {
  MatmulKernels matmul;
  const void* decode;  // Block formats only.
};

// Defined for each ggml id by format_kernels.cu.in.
template <int kId>
FormatKernels kernels_of();

FormatKernels kernels_of(int32_t type);

}  // namespace jaxggml::cuda
