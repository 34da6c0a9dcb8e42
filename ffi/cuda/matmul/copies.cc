#include "cuda/matmul/copies.h"

#include <numeric>

#include "cuda/tensor_map.h"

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
  const BoxAxis axes[] = {{uint64_t(stack.row_bytes), pitch},
                          {uint64_t(stack.spanned_rows()), rows}};
  return tensor_map(stack.data, axes, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, swizzled);
}

}  // namespace jaxggml::cuda
