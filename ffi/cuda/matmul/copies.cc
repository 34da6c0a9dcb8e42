#include "cuda/matmul/copies.h"

#include <cudaTypedefs.h>

#include <numeric>

#include "cuda/launch.h"

namespace jaxggml::cuda {

int row_chunks(const Stack& stack, int part_bytes) {
  const int alignment = std::gcd(std::gcd(16, stack.row_bytes), part_bytes);
  return ceil_div(part_bytes + 16 - alignment, 16);
}

bool fits_boxes(const Stack& stack) {
  // A box's corner has signed coordinates, and may lie a little past the last row.
  return stack.row_bytes % 16 == 0 && stack.spanned_rows() < INT32_MAX - 1024;
}

CUtensorMap boxes_of(const Stack& stack, uint32_t pitch, uint32_t rows, bool swizzled) {
  // Found at run time, so that the module loads on a machine without a driver.
  static const auto encode_map = [] {
    void* function;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding the driver's tensor maps");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t row_bytes = stack.row_bytes;
  const cuuint64_t shape[] = {row_bytes / 4, cuuint64_t(stack.spanned_rows())};
  const cuuint32_t box[] = {pitch / 4, rows}, strides[] = {1, 1};
  CUtensorMap map;
  if (!encode_map ||
      encode_map(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, const_cast<uint8_t*>(stack.data), shape,
                 &row_bytes, box, strides, CU_TENSOR_MAP_INTERLEAVE_NONE,
                 swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    throw std::runtime_error("describing the weights to the copy engine failed");
  }
  return map;
}

}  // namespace jaxggml::cuda
