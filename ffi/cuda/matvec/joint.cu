// The matvec kernel for several products at once. Each thread block branches to its pass's format.
#include "cuda/matvec/kernel.cuh"
#include "cuda/registers.cuh"
#include "formats/list.h"

namespace jaxggml::cuda {
namespace {

__global__ void __launch_bounds__(32 * kMatvecMaxWarps, 1)
    joint_pass(const __grid_constant__ JointPasses joint) {
  uint32_t index = 0;
#pragma unroll
  for (int i = 1; i < kMostJoinedPasses; ++i) index += blockIdx.x >= joint.first_slices[i];
  const MatvecPass& pass = joint.passes[index];
  visit_format(pass.product.up.type, [&]<class F>(F) JAXGGML_INLINE {
    run_matvec<DefaultDot<F>>(pass, 0, blockIdx.x - joint.first_slices[index]);
  });
}

}  // namespace

const void* joint_matvec_kernel() { return reinterpret_cast<const void*>(joint_pass); }

}  // namespace jaxggml::cuda
