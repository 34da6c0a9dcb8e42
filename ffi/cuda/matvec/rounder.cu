// The kernel that rounds a matvec's activations ahead of it. blockIdx.y is the job.
#include "cuda/matvec/stager.cuh"

namespace jaxggml::cuda {
namespace {

__global__ void __maxnreg__(kRounderRegisters)
    round_activations(const __grid_constant__ MatvecPass pass) {
  ptx::let_next_kernel_start();
  if (pass.start == Start::kEarly) ptx::wait_for_previous_kernel();
  const uint32_t warp = blockIdx.x * kRounderWarps + threadIdx.x / 32;
  Stager<1, 1> stager(pass, {blockIdx.y, 1}, warp, gridDim.x * kRounderWarps, pass.columns);
  stager.request_gains();
  ptx::wait_for_previous_kernel();
  stager.request_activations();
  stager.stage_requested(pass.staged + blockIdx.y * pass.token_bytes);
}

}  // namespace

const void* rounder_kernel() { return reinterpret_cast<const void*>(round_activations); }

}  // namespace jaxggml::cuda
