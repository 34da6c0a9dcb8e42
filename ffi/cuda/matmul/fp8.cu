// The matmul's kernels for FP8 weights and activations.
#include "cuda/matmul/kernel.cuh"
#include "cuda/matmul/operands.cuh"

namespace jaxggml::cuda {

MatmulKernels fp8_matmul_kernels() {
  return {.mma = {matmul_kernel<Fp8Operand, Mma<true, true>>(), matmul_kernel<Fp8Operand, Mma<false, true>>()},
          .wgmma = {matmul_kernel<Fp8InPlace, Wgmma<true, true>>(), matmul_kernel<Fp8InPlace, Wgmma<false, true>>()}};
}

}  // namespace jaxggml::cuda
