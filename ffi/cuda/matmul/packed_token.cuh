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
  JAXGGML_FN PackedToken(const Packing& packing, uint32_t slot) : packing_(packing) {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
    slot_ = packing.tiles.slot(min(slot, packing.tiles.slots - 1));
    exists = slot < packing.tiles.slots && slot_.exists();
    input = packing.product.input_of(slot_.job);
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

  // Where the token has its i-th 16 bytes, counted through all panels.
  JAXGGML_FN uint4* place_of(uint32_t i) const {
    uint8_t* row = packing_.panels.at(slot_.tile, i / 8) + slot_.in_tile * kPanelBytes;
    return reinterpret_cast<uint4*>(row) + swizzle(i % 8, slot_.in_tile);
  }

  // With a norm, the panels hold the activations times its gains. The rest of it is one factor, for
  // which this adds up the `squares`.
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

 private:
  const Packing& packing_;
  Slot slot_;
};

}  // namespace jaxggml::cuda
