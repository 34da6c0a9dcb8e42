// Products of bfloat16 tiles, by `wgmma` or by `mma`, behind one interface.
//
// A warp has 16 rows of each result, laid out as `mma` leaves them. With `wgmma`, four warps must
// call together, and a product runs in the background until `finish` has waited for it.
#pragma once

#include "cuda/registers.cuh"
#include "cuda/swizzled_tile.cuh"
#include "cuda/wgmma_ptx.cuh"

namespace jaxggml::cuda {

template <bool kWgmma>
struct TileProducts {
  static constexpr bool kAvailable = !kWgmma || ptx::kHasWgmma;

  // sums = left · rightᵀ, over kColumns columns, for the 16 rows of `left` that `warp` has.
  template <int kColumns, uint32_t kLeftRows, uint32_t kRows>
  JAXGGML_FN static void start_transposed(float (&sums)[kRows / 2], SwizzledTile<kLeftRows> left,
                                          uint32_t warp, SwizzledTile<kRows> right) {
    if constexpr (kWgmma) {
      const uint64_t a = ptx::swizzled_rows(left.address + warp / 4 * 64 * kPanelRowBytes);
      const uint64_t b = ptx::swizzled_rows(right.address);
      ptx::begin_wgmmas();
      ptx::wgmma_shared<Factors::kBfloat, kRows, /*kAdd=*/false>(sums, a, b);
#pragma unroll
      for (int i = 1; i < kColumns / 16; ++i) {
        ptx::wgmma_shared<Factors::kBfloat, kRows, /*kAdd=*/true>(
            sums, ptx::advanced(a, i / 4 * left.kPanelBytes + i % 4 * 32),
            ptx::advanced(b, i / 4 * right.kPanelBytes + i % 4 * 32));
      }
      ptx::commit_wgmmas();
    } else {
#pragma unroll
      for (float& sum : sums) sum = 0;
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        uint32_t a[4];
        left.load(a, 16 * warp, column);
#pragma unroll
        for (int row = 0; row < kRows; row += 16) {
          right.multiply_transposed(sums + row / 2, a, row, column);
        }
      }
    }
  }

  // sums += left · right, where `left` is in registers, in pairs.
  template <int kSums, uint32_t kRows>
  JAXGGML_FN static void start(float (&sums)[kSums], uint32_t (&left)[kRows / 4],
                               SwizzledTile<kRows> right) {
    if constexpr (kWgmma) {
      const uint64_t b = ptx::swizzled_rows(right.address, right.kPanelBytes);
      pin(left);
      pin(sums);
      ptx::begin_wgmmas();
#pragma unroll
      for (int row = 0; row < kRows; row += 16) {
        ptx::wgmma_registers<Factors::kBfloat, 2 * kSums, /*kTransposed=*/true>(
            sums, left + row / 4, ptx::advanced(b, row * kPanelRowBytes));
      }
      ptx::commit_wgmmas();
    } else {
#pragma unroll
      for (int row = 0; row < kRows; row += 16) {
#pragma unroll
        for (int column = 0; column < 2 * kSums; column += 16) {
          right.multiply(sums + column / 2, left + row / 4, row, column);
        }
      }
    }
  }

  // Waits for all but the latest kRunning products. `registers` are those that they were using.
  template <int kRunning>
  JAXGGML_FN static void finish(auto&... registers) {
    if constexpr (kWgmma) {
      ptx::wait_for_wgmmas<kRunning>();
      (pin(registers), ...);
    }
  }
};

}  // namespace jaxggml::cuda
