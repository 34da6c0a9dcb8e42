// dequantize and get_rows. Each thread decodes one run of the output.
#pragma once

#include "core/problems.h"
#include "cuda/format_kernels.h"
#include "cuda/loaded_blocks.cuh"

namespace jaxggml::cuda {

JAXGGML_FN void store_four(OutputFloats out, int64_t index, float4 values) {
  if (out.type == FloatType::kF32) {
    static_cast<float4*>(out.data)[index] = values;
  } else {
    static_cast<ushort4*>(out.data)[index] = {out.narrow(values.x), out.narrow(values.y),
                                              out.narrow(values.z), out.narrow(values.w)};
  }
}

template <Blocked F>
__global__ void __launch_bounds__(kDecodeThreads)
    decode(const __grid_constant__ Decoding decoding) {
  // A thread's values are consecutive, so they pass through here to make the stores coalesce.
  // The ninth vector keeps threads on different banks.
  __shared__ float4 runs[kDecodeThreads][9];

  const int64_t row_runs = decoding.stack.columns / kRunValues,
                all_runs = decoding.count * row_runs;
  const int64_t index = int64_t{blockIdx.x} * kDecodeThreads + threadIdx.x;
  const int64_t source = index < all_runs ? decoding.source_of(index / row_runs) : -1;
  if (source >= 0) {
    const uint32_t in_row = index % row_runs;
    const uint8_t* block = decoding.stack.row(0, source) + in_row / F::kRuns * F::kBytes;
    const Run run = F::decode(Block<MemoryBytes<F::kBytes>>{{block}, F::grid()}, in_row % F::kRuns);
    const float factor = decoding.factor_of(source);
    const auto value = [&](int i) { return value_of<F>(run, i) * factor; };
#pragma unroll
    for (int i = 0; i < kRunValues; i += 4) {
      runs[threadIdx.x][i / 4] = {value(i), value(i + 1), value(i + 2), value(i + 3)};
    }
  } else {
    for (int i = 0; i < 8; ++i) runs[threadIdx.x][i] = {};
  }
  __syncwarp();

  const int lane = threadIdx.x % 32;
#pragma unroll 2
  for (int i = lane; i < 32 * 8; i += 32) {
    if (index - lane + i / 8 >= all_runs) break;
    store_four(decoding.out, (index - lane) * 8 + i, runs[threadIdx.x - lane + i / 8][i % 8]);
  }
}

}  // namespace jaxggml::cuda
