#include "cuda/format_kernels.h"

#include "cuda/format_sizes.h"
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "formats/list.h"

namespace jaxggml::cuda {

FormatKernels kernels_of(int32_t type) {
  FormatKernels kernels{};
  visit_format(type, [&]<class F>(F) { kernels = kernels_of<F::kId>(); });
  return kernels;
}

FormatSizes sizes_of(int32_t type) {
  FormatSizes sizes{};
  visit_format(type, [&]<class F>(F) {
    if constexpr (Blocked<F>) {
      const bool is_slow = F::kSlowToDecode || 2 * F::kBytes < F::kValues;
      sizes = {F::kValues, F::kBytes, F::kGridBytes, F::kGridEntryBytes, is_slow};
    } else {
      sizes = {F::kValues, F::kBytes};
    }
  });
  return sizes;
}

void decode(const Decoding& decoding, cudaStream_t stream) {
  require_aligned({decoding.stack.data, decoding.out.data});
  const int64_t runs = decoding.count * (decoding.stack.columns / kRunValues);
  const dim3 grid(ceil_div<int64_t>(runs, kDecodeThreads));
  launch(kernels_of(decoding.stack.type).decode, {grid, kDecodeThreads}, stream, decoding);
}

}  // namespace jaxggml::cuda
