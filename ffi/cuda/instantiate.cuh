// Instantiates every per-format kernel for one format.
#pragma once

#include "cuda/decode.cuh"
#include "cuda/format_kernels.h"
#include "cuda/matmul/kernel.cuh"
#include "cuda/matmul/operands.cuh"

namespace jaxggml::cuda {

template <class F>
FormatKernels instantiate() {
  if constexpr (Blocked<F>) {
    return {matmul_kernels<BlockOperand<F>>(), reinterpret_cast<const void*>(decode<F>)};
  } else {
    return {matmul_kernels<FloatOperand<F>>(), nullptr};
  }
}

}  // namespace jaxggml::cuda
