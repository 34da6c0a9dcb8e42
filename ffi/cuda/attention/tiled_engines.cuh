// The two products of the tiled kernel. A warp has 16 rows, laid out as `mma` leaves them: of every
// eight positions or columns, a thread has two of its lower row, then two of its upper row.
#pragma once

#include "cuda/attention/pass.h"
#include "cuda/registers.cuh"
#include "cuda/wgmma_ptx.cuh"

namespace jaxggml::cuda {

template <uint32_t kShape, Factors kKeys, int kStepSize>
struct TiledEngine {
  static constexpr int kKeyColumns = kTiledShapes[kShape].key_columns;
  static constexpr int kValueColumns = kTiledShapes[kShape].value_columns;
  static constexpr Factors kKeyFactors = kKeys;
  static constexpr int kStep = kStepSize;
  static constexpr uint32_t kPanelBytes = kStep * kPanelRowBytes;
  static constexpr uint32_t kQueryPanelBytes = kTiledRows * kPanelRowBytes;

  float scores[kStep / 2];
  uint32_t weights[kStep / 4];
  float sums[kValueColumns / 2] = {};
};

// Four warps multiply together, in the background. `finish<n>` leaves n products running.
template <uint32_t kShape, Factors kKeys>
struct TiledWgmma
    : TiledEngine<kShape, kKeys, kTiledShapes[kShape].value_columns <= 128 ? 128 : 64> {
  using Base = TiledWgmma::TiledEngine;
  using Base::kStep, Base::scores, Base::sums, Base::weights;
  static constexpr bool kWarpgroups = true;
  static constexpr bool kAvailable = ptx::kHasWgmma;

  JAXGGML_FN void start_scores(uint32_t queries, uint32_t keys, uint32_t warp) {
    const uint64_t q = ptx::swizzled_rows(queries + warp / 4 * 64 * kPanelRowBytes);
    const uint64_t k = ptx::swizzled_rows(keys);
    ptx::begin_wgmmas();
    ptx::wgmma_shared<kKeys, kStep, /*kAdd=*/false>(scores, q, k);
#pragma unroll
    for (int i = 1; i < Base::kKeyColumns / 16; ++i) {
      ptx::wgmma_shared<kKeys, kStep, /*kAdd=*/true>(
          scores, q + i / 4 * Base::kQueryPanelBytes / 16 + i % 4 * 2,
          k + i / 4 * Base::kPanelBytes / 16 + i % 4 * 2);
    }
    ptx::commit_wgmmas();
  }

  JAXGGML_FN void start_sums(uint32_t values) {
    const uint64_t v = ptx::swizzled_rows(values, Base::kPanelBytes);
    pin(weights);
    pin(sums);
    ptx::begin_wgmmas();
#pragma unroll
    for (int i = 0; i < kStep / 16; ++i) {
      ptx::wgmma_bfloat<Base::kValueColumns, /*kTransposed=*/true>(sums, weights + 4 * i,
                                                                   v + i * kPanelRowBytes);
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
};

template <uint32_t kShape, Factors kKeys>
struct TiledMma : TiledEngine<kShape, kKeys, kTiledShapes[kShape].key_columns <= 128 ? 64 : 32> {
  using Base = TiledMma::TiledEngine;
  using Base::kStep, Base::scores, Base::sums, Base::weights;
  static constexpr bool kWarpgroups = false;
  static constexpr bool kAvailable = true;

  JAXGGML_FN void start_scores(uint32_t queries, uint32_t keys, uint32_t warp) {
    const uint32_t lane = threadIdx.x % 32;
#pragma unroll
    for (float& score : scores) score = 0;
#pragma unroll
    for (int chunk = 0; chunk < Base::kKeyColumns / 8; chunk += 2) {
      uint32_t q[4], k[4];
      ptx::load_matrices(
          q, queries + place(Base::kQueryPanelBytes, 16 * warp + lane % 16, chunk, lane / 16));
#pragma unroll
      for (int row = 0; row < kStep; row += 16) {
        ptx::load_matrices(
            k, keys + row * kPanelRowBytes +
                   place(Base::kPanelBytes, lane / 16 * 8 + lane % 8, chunk, lane / 8 % 2));
        ptx::mma<kKeys>(scores + row / 2, q, k);
        ptx::mma<kKeys>(scores + row / 2 + 4, q, k + 2);
      }
    }
  }

  JAXGGML_FN void start_sums(uint32_t values) {
    const uint32_t lane = threadIdx.x % 32;
#pragma unroll
    for (int row = 0; row < kStep; row += 16) {
#pragma unroll
      for (int chunk = 0; chunk < Base::kValueColumns / 8; chunk += 2) {
        uint32_t v[4];
        ptx::load_matrices</*kTransposed=*/true>(
            v,
            values + row * kPanelRowBytes + place(Base::kPanelBytes, lane % 16, chunk, lane / 16));
        ptx::mma<Factors::kBfloat>(sums + 4 * chunk, weights + row / 4, v);
        ptx::mma<Factors::kBfloat>(sums + 4 * chunk + 4, weights + row / 4, v + 2);
      }
    }
  }

  template <int>
  JAXGGML_FN void finish_scores() {}
  JAXGGML_FN void finish_sums() {}

 private:
  // Of a row's `chunk`, which is even, or with `odd`, of the next one.
  JAXGGML_FN static uint32_t place(uint32_t panel_bytes, uint32_t row, int chunk, uint32_t odd) {
    return chunk / 8 * panel_bytes + row * kPanelRowBytes + 16 * swizzle(chunk % 8 | odd, row);
  }
};

}  // namespace jaxggml::cuda
