// Instantiates every per-format kernel for one format.
#pragma once

#include "cuda/decode.cuh"
#include "cuda/format_kernels.h"
#include "cuda/matmul/kernel.cuh"
#include "cuda/matmul/operands.cuh"
#include "cuda/matmul/small_batch/kernel.cuh"

namespace jaxggml::cuda {

template <class F>
FormatKernels instantiate() {
  if constexpr (Blocked<F>) {
    return {small_batch_kernel<BlockOperand<F>>(), matmul_kernels<BlockOperand<F>>(),
            reinterpret_cast<const void*>(decode<F>)};
  } else {
    return {small_batch_kernel<FloatOperand<F>>(), matmul_kernels<FloatOperand<F>>(), nullptr};
  }
}

}  // namespace jaxggml::cuda
