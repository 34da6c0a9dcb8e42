// The streaming attention kernel, for few queries per cache head, as in decoding.
#include "cuda/attention/stream_engines.cuh"
#include "cuda/attention/streamer.cuh"

namespace jaxggml::cuda {
namespace {

template <class Engine, bool kBoxes>
__global__ void __launch_bounds__(32 * Engine::kWarps, 1)
    stream_cache(const __grid_constant__ StreamPass pass) {
  if (const uint32_t warp = ptx::uniform(threadIdx.x / 32); kBoxes && ptx::elect_one()) {
    if (warp < 2) ptx::prefetch_tensor_map(warp ? &pass.value_boxes : &pass.key_boxes);
    ptx::init_barrier(barrier_of(pass, warp, 0));
    ptx::init_barrier(barrier_of(pass, warp, 1));
    ptx::publish_barriers();
  }
  const SequencePool pool(pass, blockIdx.z);
  uint32_t laps = 0;
  pool.for_each_split(blockIdx.y, [&](const Split& split) JAXGGML_INLINE {
    Streamer<Engine, kBoxes>(pass, split, laps).run(laps);
    __syncthreads();
  });
}

template <class Engine, bool kBoxes = false>
StreamKernel kernel_of() {
  return {reinterpret_cast<const void*>(stream_cache<Engine, kBoxes>),
          Engine::kRows,
          Engine::kColumns,
          Engine::kStep,
          Engine::kWarps,
          sizeof(typename Engine::Out),
          kBoxes};
}

template <int kColumns, bool kBoxes>
StreamKernel tensor_kernel(uint32_t rows) {
  return rows <= 8 ? kernel_of<TensorEngine<8, kColumns>, kBoxes>()
                   : kernel_of<TensorEngine<16, kColumns>, kBoxes>();
}

template <int kColumns>
StreamKernel tensor_kernel(uint32_t rows, bool box_copies) {
  return box_copies ? tensor_kernel<kColumns, true>(rows) : tensor_kernel<kColumns, false>(rows);
}

}  // namespace

StreamKernel stream_kernel(const AttentionPass& pass, bool box_copies) {
  const uint32_t columns = pass.key_columns <= 256 ? pass.value_columns : kMostValueColumns;
  if (pass.exact) {
    return columns <= 128 ? kernel_of<ExactEngine<128>>() : kernel_of<ExactEngine<512>>();
  }
  // The narrowest engine has the longest steps, and each must lie on one page.
  const bool long_steps_fit =
      !pass.pages.table || pass.pages.size.count % TensorEngine<8, 64>::kStep == 0;
  if (columns <= 64 && long_steps_fit) return tensor_kernel<64>(pass.rows, box_copies);
  if (columns <= 128) return tensor_kernel<128>(pass.rows, box_copies);
  if (columns <= 256) return tensor_kernel<256>(pass.rows, box_copies);
  return kernel_of<TensorEngine<8, 512>>();
}

}  // namespace jaxggml::cuda
