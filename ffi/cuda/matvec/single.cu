// The matvec kernels for one product, each of which has a single format and count of tokens.
#include "cuda/floats.cuh"
#include "cuda/matvec/kernel.cuh"
#include "formats/list.h"

namespace jaxggml::cuda {
namespace {

// Stages all the activations once, for the thread blocks of the pass to copy. blockIdx.y is the
// job.
template <class Dot>
__global__ void __launch_bounds__(kRounderThreads)
    round_activations(const __grid_constant__ MatvecPass pass) {
  ptx::let_next_kernel_start();
  const uint32_t column = 8 * (blockIdx.x * kRounderThreads + threadIdx.x);
  const bool in_row = column < pass.columns;
  auto* staged = static_cast<typename Dot::Staged*>(pass.rounded) + blockIdx.y * pass.token_spans;
  ptx::wait_for_previous_kernel();
  const uint64_t at = uint64_t{blockIdx.y} * pass.columns + (in_row ? column : 0);
  Dot::stage(load_floats<8>(pass.product.x, at).values, column, in_row, staged);
}

template <class Dot>
MatvecKernel kernel_of() {
  return {reinterpret_cast<const void*>(matvec_pass<Dot>),
          nullptr,
          Dot::kTokens,
          Dot::kSpanValues,
          Dot::kSpanBytes,
          sizeof(typename Dot::Staged),
          Dot::kGridBytes,
          !Blocked<typename Dot::Format>,
          requires { requires Dot::Format::kSlowToDecode; }};
}

}  // namespace

MatvecKernel matvec_kernel(int32_t type, bool exact, int tokens) {
  MatvecKernel kernel{};
  visit_format(type, [&]<class F>(F) {
    if constexpr (Blocked<F>) {
      kernel = exact         ? kernel_of<ExactDot<F>>()
               : tokens == 1 ? kernel_of<RoundedDot<F, 1>>()
               : tokens == 2 ? kernel_of<RoundedDot<F, 2>>()
                             : kernel_of<RoundedDot<F, 4>>();
      if (kernel.tokens > 1)
        kernel.rounder = reinterpret_cast<const void*>(round_activations<DefaultDot<F>>);
    } else {
      kernel = kernel_of<DefaultDot<F>>();
    }
  });
  return kernel;
}

}  // namespace jaxggml::cuda
