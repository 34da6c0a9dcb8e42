// The matmul's kernels for FP8 weights and activations.
#include "cuda/matmul/kernel.cuh"
#include "cuda/matmul/operands.cuh"

namespace jaxggml::cuda {

MatmulKernels fp8_matmul_kernels() {
  return {.any = {matmul_kernel<Fp8Operand, NarrowMma<true>>(),
                  matmul_kernel<Fp8Operand, WideMma<true>>()},
          .hopper = {matmul_kernel<Fp8InPlace, Wgmma<Fp8WgmmaEngine, 32>>(),
                     matmul_kernel<Fp8InPlace, WideFp8Wgmma>()}};
}

}  // namespace jaxggml::cuda
