// The matvec kernel for several products at once. Each thread block branches to its pass's format.
#include <algorithm>

#include "cuda/matvec/kernel.cuh"
#include "cuda/matvec/plan.h"
#include "cuda/registers.cuh"
#include "formats/list.h"
#include "formats/types/q4_k.h"
#include "formats/types/q6_k.h"

namespace jaxggml::cuda {
namespace {

// The kernel for all formats has almost a megabyte of code, and on an H100 takes 2 µs longer than
// a small one. So the formats of Q4_K_M, which most files use, have a kernel to themselves, and so
// do the floats.
enum class Family { kCommon, kFloats, kAll };

template <class F>
__host__ __device__ constexpr bool is_in(Family family) {
  if (family == Family::kCommon) return F::kId == Q4_K::kId || F::kId == Q6_K::kId;
  return family == Family::kAll || !Blocked<F>;
}

template <Family kFamily>
__global__ void __launch_bounds__(32 * kMatvecMaxWarps, 1)
    joint_pass(const __grid_constant__ JointPasses joint) {
  uint32_t index = 0;
#pragma unroll
  for (int i = 1; i < kMostJoinedPasses; ++i) index += blockIdx.x >= joint.first_blocks[i];
  const MatvecPass& pass = joint.passes[index];
  const auto place = joint.slices[index].divmod(blockIdx.x - joint.first_blocks[index]);
  visit_format(pass.product.up.type, [&]<class F>(F) JAXGGML_INLINE {
    if constexpr (is_in<F>(kFamily)) {
      run_matvec<DefaultDot<F>>(pass, place.quotient, place.remainder);
    }
  });
}

}  // namespace

const void* joint_matvec_kernel(std::span<const Product> products) {
  const auto all_in = [&](Family family) {
    bool found = true;
    for (const Product& own : products) {
      visit_format(own.up.type, [&]<class F>(F) { found &= is_in<F>(family); });
    }
    return found;
  };
  return reinterpret_cast<const void*>(all_in(Family::kCommon)   ? joint_pass<Family::kCommon>
                                       : all_in(Family::kFloats) ? joint_pass<Family::kFloats>
                                                                 : joint_pass<Family::kAll>);
}

}  // namespace jaxggml::cuda
