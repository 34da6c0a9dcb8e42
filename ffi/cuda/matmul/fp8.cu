#include "cuda/matmul/kernel.cuh"
#include "cuda/matmul/operands.cuh"

namespace jaxggml::cuda {

MatmulKernels fp8_matmul_kernels() { return matmul_kernels<Fp8Operand>(); }

}  // namespace jaxggml::cuda
