// One token, as the kernels that write panels see it.
#pragma once

#include "cuda/matmul/panels.cuh"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {

class PackedToken {
 public:
  // The tiled kernel reads the groups at once, so it starts only when they are written.
  // The kernel that rounds weights relies on that order too.
  JAXGGML_FN PackedToken(const Packing& packing, uint32_t index) : packing_(packing) {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    const uint32_t first = index * packing.sharers();
    slot = packing.tiles.slot(min(first, packing.tiles.slots - 1));
    exists = first < packing.tiles.slots && (packing.tiles.routed() || slot.exists());
    input = packing.tiles.routed() ? index : slot.job;
  }

  // Without ids, the token has one slot. With them, it has one for each expert that reads it.
  JAXGGML_FN void for_each_slot(auto write) const {
    if (slot.exists()) write(slot);
#pragma unroll 1
    for (uint32_t i = 1; i < packing_.sharers(); ++i) {
      const Slot other = packing_.tiles.slot(slot.job + i);
      if (other.exists()) write(other);
    }
  }

  // From a multiple of kCount on, with zeros past the last column.
  template <class T, int kCount>
  JAXGGML_FN Values<T, kCount> from(uint32_t column, bool aligned) const {
    const T* first =
        static_cast<const T*>(packing_.product.x.data) + uint64_t{input} * columns() + column;
    Values<T, kCount> values{};
    if (aligned) {
      if (column < columns()) values = *reinterpret_cast<const Values<T, kCount>*>(first);
    } else {
#pragma unroll
      for (uint32_t i = 0; i < kCount; ++i) {
        if (column + i < columns()) values.values[i] = first[i];
      }
    }
    return values;
  }

  JAXGGML_FN uint32_t columns() const { return packing_.product.up.columns; }

  // With a norm, 8-bit panels hold the activations times its gains. The rest of it is one factor,
  // for which this adds up the `squares`.
  template <class T>
  JAXGGML_FN Eight times_gains(const Values<T, 8>& x, uint32_t column, float& squares) const {
    Eight own = column < columns() ? load_floats<8>(packing_.product.norm.gain, column) : Eight{};
#pragma unroll
    for (int i = 0; i < 8; ++i) squares = fmaf(x[i], x[i], squares), own.values[i] *= x[i];
    return own;
  }

  // By a whole thread block.
  template <int kWarps>
  JAXGGML_FN float norm_factor(float squares) const {
    __shared__ float of_warps[kWarps];
    const float of_warp = sum_of_lanes(squares);
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = of_warp;
    __syncthreads();
    return packing_.product.norm.factor(sum_of_lanes<1, kWarps>(of_warps[threadIdx.x % kWarps]),
                                        columns());
  }

  bool exists;
  uint32_t input;
  Slot slot;  // Its first.

 private:
  const Packing& packing_;
};

}  // namespace jaxggml::cuda
