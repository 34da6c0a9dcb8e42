// The matvec kernels for one product, each of which has a single format and count of tokens.
#include "cuda/matvec/kernel.cuh"
#include "formats/list.h"

namespace jaxggml::cuda {
namespace {

template <class Dot>
MatvecKernel kernel_of() {
  return {reinterpret_cast<const void*>(matvec_pass<Dot>),
          Dot::kTokens,
          Dot::kSpanValues,
          Dot::kSpanBytes,
          sizeof(typename Dot::Staged),
          Dot::kGridBytes,
          !Blocked<typename Dot::Format>};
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
    } else {
      kernel = kernel_of<DefaultDot<F>>();
    }
  });
  return kernel;
}

}  // namespace jaxggml::cuda
