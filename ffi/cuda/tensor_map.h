// Builds tensor maps for Hopper's Tensor Memory Accelerator (TMA). A map describes an array, from
// which the TMA copies rectangular boxes to shared memory.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "cuda/launch.h"

namespace jaxggml::cuda {

struct BoxAxis {
  uint64_t size;
  uint32_t box;
  uint64_t stride = 0;  // In bytes. By default, the axes before it lie close together.
};

// The first axis counts bytes, in multiples of 16, but a box's corner counts `Word`s, of which a
// box can span 256. What a box has outside the array becomes zeros.
template <class Word = uint32_t, int kRank>
CUtensorMap tensor_map(const void* data, const BoxAxis (&axes)[kRank],
                       CUtensorMapL2promotion promotion, bool swizzled = false) {
  // Found at run time, so that the module loads on a machine without a driver.
  static const auto encode_map = [] {
    void* function;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding the driver's tensor maps");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  cuuint64_t shape[kRank], strides[kRank];
  cuuint32_t box[kRank], steps[kRank];
  for (int i = 0; i < kRank; ++i) {
    shape[i] = axes[i].size / (i ? 1 : sizeof(Word));
    box[i] = axes[i].box / (i ? 1 : sizeof(Word));
    strides[i] = axes[i].stride ? axes[i].stride : i ? axes[i - 1].size * strides[i - 1] : 1;
    steps[i] = 1;
  }
  constexpr auto kType =
      sizeof(Word) == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32 : CU_TENSOR_MAP_DATA_TYPE_UINT64;
  CUtensorMap map;
  if (!encode_map || encode_map(&map, kType, kRank, const_cast<void*>(data), shape, strides + 1,
                                box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                                swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                                promotion, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    throw std::runtime_error("describing an array to the TMA unit failed");
  }
  return map;
}

}  // namespace jaxggml::cuda
