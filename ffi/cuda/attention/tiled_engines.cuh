// The two products of the tiled kernels. A warp has 16 rows, laid out as `mma` leaves them: of
// every eight positions or columns, a thread has two of its lower row, then two of its upper row.
#pragma once

#include "cuda/attention/pass.h"
#include "cuda/registers.cuh"
#include "cuda/swizzled_tile.cuh"
#include "cuda/wgmma_ptx.cuh"

namespace jaxggml::cuda {

// Packed values are bfloat16, and have their columns rearranged.
enum class Feed { kPacked, kDirect };

template <uint32_t kShape, Factors kKeys, Feed kFeed, int kStepSize>
struct TiledEngine {
  static constexpr int kKeyColumns = kTiledShapes[kShape].key_columns;
  static constexpr int kValueColumns = kTiledShapes[kShape].value_columns;
  static constexpr bool kLatent = kTiledShapes[kShape].latent,
                        kWide = kTiledShapes[kShape].is_wide();
  static constexpr uint32_t kRows = kTiledShapes[kShape].rows();
  static constexpr int kOwnColumns = kValueColumns / (kWide ? 2 : 1);  // Of one warp.
  static constexpr bool kPacked = kFeed == Feed::kPacked;
  static constexpr Factors kKeyFactors = kKeys, kValueFactors = kPacked ? Factors::kBfloat : kKeys;
  static constexpr int kStep = kStepSize;

  using Queries = SwizzledTile<kRows, kKeyFactors>;
  using Keys = SwizzledTile<kStep, kKeyFactors>;
  using Values = SwizzledTile<kStep, kValueFactors>;
  static constexpr uint32_t kPanelBytes = Keys::kPanelBytes;
  // Where a slot has the values. Packed ones have slots of their own.
  static constexpr uint32_t kValuesInSlot = kLatent || kPacked ? 0 : 2 * kStep * kKeyColumns;

  JAXGGML_FN static uint32_t first_row(uint32_t warp) { return 16 * (kWide ? warp % 4 : warp); }
  JAXGGML_FN static uint32_t first_column(uint32_t warp) {
    return kWide ? warp / 4 * kOwnColumns : 0;
  }

  // Of each panel of the keys, a warp multiplies so many columns, from `first_key_column` on.
  static constexpr int kOwnKeyColumns = kPanelColumns / (kWide ? 2 : 1);
  JAXGGML_FN static uint32_t first_key_column(uint32_t warp) {
    return kWide ? warp / 4 * kOwnKeyColumns : 0;
  }

  float scores[kStep / 2];
  uint32_t weights[kStep / 4];
  float sums[kOwnColumns / 2] = {};
};

// As long as shared memory and the registers allow. A direct kernel's loaders need more of those.
constexpr int wgmma_step(TiledShape shape, Feed feed) {
  const int packed = shape.value_columns <= 128 ? 128 : 64;
  return feed == Feed::kDirect || shape.is_wide() ? packed / 2 : packed;
}

// Four warps multiply together, in the background. `finish<n>` leaves n products running.
template <uint32_t kShape, Factors kKeys, Feed kFeed>
struct TiledWgmma : TiledEngine<kShape, kKeys, kFeed, wgmma_step(kTiledShapes[kShape], kFeed)> {
  using Base = TiledWgmma::TiledEngine;
  using Base::kStep, Base::scores, Base::sums, Base::weights;
  static constexpr bool kWarpgroups = true;
  static constexpr bool kAvailable = ptx::kHasWgmma;

  JAXGGML_FN void start_scores(uint32_t queries, uint32_t keys, uint32_t warp) {
    constexpr int kEach = Base::kOwnKeyColumns / 16;  // Instructions for a panel.
    const uint32_t skipped = 2 * Base::first_key_column(warp);
    const uint64_t q = rows_at(queries + Base::first_row(warp / 4 * 4) * kPanelRowBytes + skipped);
    const uint64_t k = rows_at(keys + skipped);
    ptx::begin_wgmmas();
    ptx::wgmma_shared<kKeys, kStep, /*kAdd=*/false>(scores, q, k);
#pragma unroll
    for (int i = 1; i < Base::kKeyColumns / kPanelColumns * kEach; ++i) {
      ptx::wgmma_shared<kKeys, kStep, /*kAdd=*/true>(
          scores, ptx::advanced(q, i / kEach * Base::Queries::kPanelBytes + i % kEach * 32),
          ptx::advanced(k, i / kEach * Base::kPanelBytes + i % kEach * 32));
    }
    ptx::commit_wgmmas();
  }

  // `values` is where the warp's own columns start.
  JAXGGML_FN void start_sums(uint32_t values) {
    const uint64_t v = ptx::swizzled_rows(values, Base::kPanelBytes);
    pin(weights);
    pin(sums);
    ptx::begin_wgmmas();
#pragma unroll
    for (int i = 0; i < kStep / 16; ++i) {
      ptx::wgmma_registers<Base::kValueFactors, Base::kOwnColumns, /*kTransposed=*/true>(
          sums, weights + 4 * i, ptx::advanced(v, 16 * i * kPanelRowBytes));
    }
    ptx::commit_wgmmas();
  }

  template <int kRunning>
  JAXGGML_FN void finish_scores() {
    ptx::wait_for_wgmmas<kRunning>();
    pin(scores);
  }

  JAXGGML_FN void finish_sums() {
    ptx::wait_for_wgmmas<0>();
    pin(sums);
    pin(weights);
  }

 private:
  // A direct kernel has no registers to spare. The reduction puts the address in a uniform one, and
  // keeps the compiler from working out every instruction's own before the loop.
  JAXGGML_FN static uint64_t rows_at(uint32_t address) {
    return ptx::swizzled_rows(Base::kPacked ? address : __reduce_or_sync(~0u, address));
  }
};

template <uint32_t kShape, Factors kKeys, Feed kFeed>
struct TiledMma
    : TiledEngine<kShape, kKeys, kFeed, kTiledShapes[kShape].key_columns <= 128 ? 64 : 32> {
  using Base = TiledMma::TiledEngine;
  using Base::kStep, Base::scores, Base::sums, Base::weights;
  static constexpr bool kWarpgroups = false;
  static constexpr bool kAvailable = true;

  JAXGGML_FN void start_scores(uint32_t queries, uint32_t keys, uint32_t warp) {
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll
    for (int own = 0; own < Base::kKeyColumns / (Base::kWide ? 2 : 1); own += 16) {
      const uint32_t column = own / Base::kOwnKeyColumns * kPanelColumns +
                              own % Base::kOwnKeyColumns + Base::first_key_column(warp);
      uint32_t q[4];
      typename Base::Queries{queries}.load(q, Base::first_row(warp), column);
#pragma unroll
      for (int row = 0; row < kStep; row += 16) {
        typename Base::Keys{keys}.multiply_transposed(scores + row / 2, q, row, column);
      }
    }
  }

  JAXGGML_FN void start_sums(uint32_t values) {
#pragma unroll
    for (int row = 0; row < kStep; row += 16) {
#pragma unroll
      for (int column = 0; column < Base::kOwnColumns; column += 16) {
        typename Base::Values{values}.multiply(sums + column / 2, weights + row / 4, row, column);
      }
    }
  }

  template <int>
  JAXGGML_FN void finish_scores() {}
  JAXGGML_FN void finish_sums() {}
};

// `Kernel<Engine>::function()` is the kernel for an engine.
template <template <class> class Kernel, Feed kFeed, uint32_t kShape = 0>
TiledKernel choose_tiled_kernel(uint32_t shape, Factors keys, bool wgmma) {
  constexpr uint32_t kNext = kShape + 1;
  if constexpr (kNext <
                std::size(kTiledShapes) - (kFeed == Feed::kPacked)) {  // Latents are never packed.
    if (shape > kShape) return choose_tiled_kernel<Kernel, kFeed, kNext>(shape, keys, wgmma);
  }
  const auto of_type = [&]<template <uint32_t, Factors, Feed> class Engine>() -> TiledKernel {
    using Half = Engine<kShape, Factors::kHalf, kFeed>;
    using Bfloat = Engine<kShape, Factors::kBfloat, kFeed>;
    return {keys == Factors::kHalf ? Kernel<Half>::function() : Kernel<Bfloat>::function(),
            Half::kStep};
  };
  return wgmma ? of_type.template operator()<TiledWgmma>()
               : of_type.template operator()<TiledMma>();
}

}  // namespace jaxggml::cuda
