#include "cuda/format_kernels.h"

#include "cuda/launch.h"
#include "cuda/operations.h"
#include "formats/list.h"

namespace jaxggml::cuda {

FormatKernels kernels_of(int32_t type) {
  FormatKernels kernels{};
  visit_format(type, [&]<class F>(F) { kernels = kernels_of<F::kId>(); });
  return kernels;
}

void decode(const Decoding& decoding, cudaStream_t stream) {
  require_aligned({decoding.stack.data, decoding.out.data});
  const int64_t runs = decoding.count * (decoding.stack.columns / kRunValues);
  const dim3 grid(ceil_div<int64_t>(runs, kDecodeThreads));
  launch(kernels_of(decoding.stack.type).decode, {grid, kDecodeThreads}, stream, decoding);
}

}  // namespace jaxggml::cuda
