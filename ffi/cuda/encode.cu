// quantize. Each thread encodes one block.
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "formats/encoding.h"
#include "formats/list.h"

namespace jaxggml::cuda {
namespace {

constexpr int kThreads = 128;

template <Encodable F>
__global__ void __launch_bounds__(kThreads) encode_blocks(Encoding encoding) {
  const int64_t block = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (block < encoding.blocks) encode_block<F>(encoding.x, block, encoding.out);
}

}  // namespace

void encode(const Encoding& encoding, cudaStream_t stream) {
  visit_format(encoding.type, [&]<class F>(F) {
    if constexpr (Encodable<F>) {
      const dim3 grid(ceil_div<int64_t>(encoding.blocks, kThreads));
      launch(reinterpret_cast<const void*>(encode_blocks<F>), {grid, kThreads}, stream, encoding);
    }
  });
}

}  // namespace jaxggml::cuda
