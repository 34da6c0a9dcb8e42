// The 8-bit GEMM on Hopper. The two thread blocks of a cluster take 128 tokens of a tile each, and
// share the copies of its weights. In each, two warpgroups multiply 64 tokens by all the rows, and
// three loader threads fill ring buffers: one with weights, and one for each warpgroup's tokens.
//
// The tensor cores' sums move to float32 wherever the scales change. Registers have room for such
// sums of one half, and while one warpgroup adds its own, the other has the tensor cores.
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/heads.cuh"
#include "cuda/gemm/ptx.cuh"
#include "cuda/ring.cuh"
#include "cuda/shared.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kWarpgroups = 2, kThreads = 128 * (kWarpgroups + 1);
constexpr uint32_t kCluster = 2, kWarpgroupTokens = kGemmTileTokens / kCluster / kWarpgroups;
static_assert(kChunkPanels == kCluster);

// A slot is one chunk of a warpgroup's tokens, or of a half.
constexpr uint32_t kTokenPanelBytes = kWarpgroupTokens * kPanelBytes, kTokenSlots = 3;
constexpr uint32_t kWeightPanelBytes = kHalfRows * kPanelBytes, kWeightSlots = 4;
constexpr uint32_t kTokenRingBytes = kTokenSlots * kChunkPanels * kTokenPanelBytes;
constexpr uint32_t kScaleBytes = kHalfRows * sizeof(float);  // For each slot of weights.
constexpr uint32_t kTokensOffset = kWeightSlots * kChunkPanels * kWeightPanelBytes;
constexpr uint32_t kScalesOffset = kTokensOffset + kWarpgroups * kTokenRingBytes;
constexpr uint32_t kBarriersOffset = kScalesOffset + kWeightSlots * kScaleBytes;
constexpr int kSharedBytes = kBarriersOffset + (1 + kWarpgroups) * kRingBarrierBytes;

// So many chunks before a tile's end, its residual starts for the L2 cache.
constexpr uint32_t kPrefetchChunks = 6;

// `wgmma` reads a slot of weights for a whole warp, so one lane frees it, in both thread blocks.
// With int8, each lane also reads its own block's scales. It arrives there itself, which costs no
// more than one arrival for the warp, and is an order that racecheck can follow.
template <Bytes kBytes>
constexpr uint32_t kWeightReaders = 4 * kWarpgroups * (kBytes == Bytes::kInt8 ? 32 + 1 : kCluster);

JAXGGML_FN uint32_t scales_of(const Ring& weights) {
  return shared_start() + kScalesOffset + weights.slot() * kScaleBytes;
}

JAXGGML_FN uint32_t first_token_of(uint32_t rank, uint32_t warpgroup) {
  return (rank * kWarpgroups + warpgroup) * kWarpgroupTokens;
}

JAXGGML_FN void load_tokens(const GemmPass& pass, Ring ring, uint32_t warpgroup) {
  const uint64_t policy = ptx::cache_policy(/*read_once=*/false);
  for_each_tile<kCluster>(pass, [&](const GemmTile& tile, uint32_t rank) {
    const uint32_t first = min(first_token_of(rank, warpgroup), tile.tokens);
    const uint32_t bytes = min(tile.tokens - first, kWarpgroupTokens) * kPanelBytes;
    const uint8_t* from = pass.panels.at(tile, 0) + first * kPanelBytes;
#pragma unroll 1
    for (uint32_t chunk = 0; chunk < pass.chunks; ++chunk, ring.advance()) {
      ring.wait_until_free();
      ptx::expect_bytes(ring.full(), kChunkPanels * bytes);
#pragma unroll
      for (uint32_t i = 0; i < kChunkPanels && bytes; ++i, from += tile.tokens * kPanelBytes)
        ptx::bulk_copy(shared_start() + ring.offset() + i * kTokenPanelBytes, from, bytes,
                       ring.full(), policy);
    }
  });
}

// Each thread block fetches one of a slot's two panels, for both.
template <Bytes kBytes>
JAXGGML_FN void load_weights(const GemmPass& pass, Ring ring) {
  constexpr uint32_t kScales = kBytes == Bytes::kInt8 ? kScaleBytes : 0;
  const uint64_t policy = ptx::cache_policy(/*read_once=*/false);
  for_each_tile<kCluster>(pass, [&](const GemmTile& tile, uint32_t rank) {
#pragma unroll 1
    for (uint32_t chunk = 0; chunk < pass.chunks; ++chunk) {
#pragma unroll
      for (int half = 0; half < 2; ++half, ring.advance()) {
        const uint32_t row = tile.byte_row(half),
                       column = chunk * kChunkColumns + rank * kPanelBytes;
        const ByteRows& from = tile.part.halves[half];
        ring.wait_until_free();
        ptx::expect_bytes(ring.full(), kChunkPanels * kWeightPanelBytes + kScales);
        ptx::box_copy_to_pair(shared_start() + ring.offset() + rank * kWeightPanelBytes,
                              &tile.part.boxes[half], row >> tile.part.order.period_log2,
                              column / 4, ring.full());
        if (kScales)
          ptx::bulk_copy(scales_of(ring), from.scales + chunk * from.rows + row, kScales,
                         ring.full(), policy);
      }
    }
  });
  // The other thread block still arrives at these barriers, so they must outlive its reads.
  for (uint32_t i = 0; i < kWeightSlots; ++i, ring.advance()) ring.wait_until_free();
}

template <Bytes kBytes>
class Warpgroup {
  static constexpr int kGroups = kHalfRows / kGroupRows, kSums = 8 * kGroups;
  using Epilogue = GemmEpilogue<kGroups>;

 public:
  JAXGGML_FN Warpgroup(const GemmPass& pass, Ring tokens, Ring weights)
      : pass_(pass), tokens_(tokens), weights_(weights) {}

  // `first_token` is the warp's.
  JAXGGML_FN void run(const GemmTile& tile, uint32_t first_token) {
    const Epilogue epilogue(pass_, tile, first_token, 0);
    Epilogue::Sums sums = {};
    if constexpr (kBytes == Bytes::kInt8) {
      // The shuffle keeps ptxas from working these out again for every chunk.
      const auto offset = [&](int group) {
        return __shfl_sync(~0u, 4 * tile.part.order.row_of(threadIdx.x, group), threadIdx.x % 4);
      };
      const uint32_t offsets[] = {offset(0), offset(1)};
#pragma unroll 1
      for (uint32_t chunk = 0; chunk < pass_.chunks; ++chunk) {
        if (chunk == pass_.chunks - min(pass_.chunks, kPrefetchChunks)) [[unlikely]]
          epilogue.prefetch_residual();
        const ChunkScales scales(pass_, tile, first_token, chunk);
        tokens_.wait_until_full();
        add_int8<0>(sums, scales, offsets), add_int8<1>(sums, scales, offsets);
      }
    } else {
      float scales[2] = {};  // Each lane has those of one of 32 panels.
#pragma unroll 1
      for (uint32_t panel = 0; panel < pass_.panels.per_tile; panel += kChunkPanels) {
        if (kBytes == Bytes::kTiledFp8 && panel % 32 == 0) [[unlikely]] {
#pragma unroll
          for (int half = 0; half < 2; ++half)
            scales[half] = tile_scale(tile, half, tile.row + half * tile.part.second_half,
                                      panel + threadIdx.x % 32);
        }
        tokens_.wait_until_full();
        add_fp8<0>(sums, scales[0], panel), add_fp8<1>(sums, scales[1], panel);
      }
    }
    epilogue.apply_scales_and_biases(sums);
    if (kBytes == Bytes::kInt8 && tile.part.heads.columns) {
      finish_heads(sums, tile.part,
                   {tile.first_job + token_of(tile, first_token, 0),
                    tile.first_job + token_of(tile, first_token, 1)});
    }
    epilogue.store(sums);
  }

 private:
  // One chunk of a half. `offsets` are those of the scales of a band's two groups.
  template <int kHalf>
  JAXGGML_FN void add_int8(Epilogue::Sums& sums, const ChunkScales& scales,
                           const uint32_t (&offsets)[2]) {
    GroupSums<int> products[kGroups];
    weights_.wait_until_full();
    start(flat(products), 0, kChunkPanels);
    ptx::wait_for_wgmmas<0>();
    if (kHalf == 1) free_tokens();
#pragma unroll
    for (int i = 0; i < kSums; ++i) asm volatile("" : "+r"(flat(products)[i]));
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const uint32_t rows =
          scales_of(weights_) + offsets[i % 2] + i / 2 * kBandRows * sizeof(float);
      scales.add(sums[kHalf * kGroups + i], products[i], shared_at<Four>(rows));
    }
    free_weights();
#pragma unroll
    for (int i = 0; i < kGroups; ++i) pin(sums[kHalf * kGroups + i].values);
  }

  // One chunk of a half. FP8 tensor cores sum with about 14 bits, so they must not go on for
  // longer.
  template <int kHalf>
  JAXGGML_FN void add_fp8(Epilogue::Sums& sums, float lane_scale, uint32_t first_panel) {
    constexpr int kAtOnce = kBytes == Bytes::kTiledFp8 ? 1 : kChunkPanels;
    weights_.wait_until_full();
#pragma unroll
    for (int panel = 0; panel < kChunkPanels; panel += kAtOnce) {
      const float scale =
          kBytes == Bytes::kTiledFp8 ? __shfl_sync(~0u, lane_scale, first_panel + panel) : 1;
      float products[kSums], *own = flat(sums + kHalf * kGroups);
      start(products, panel, kAtOnce);
      ptx::wait_for_wgmmas<0>();
      if (panel + kAtOnce == kChunkPanels) {
        free_weights();
        if (kHalf == 1) free_tokens();
      }
      pin(products);
#pragma unroll
      for (int i = 0; i < kSums; ++i) own[i] = fmaf(products[i], scale, own[i]), pin(own[i]);
    }
  }

  // Starts multiplying `count` panels of the two slots.
  JAXGGML_FN void start(auto* products, int first, int count) const {
    const uint64_t x = ptx::swizzled_rows(shared_start() + tokens_.offset());
    const uint64_t w = ptx::swizzled_rows(shared_start() + weights_.offset());
    ptx::begin_wgmmas();
#pragma unroll
    for (int i = 4 * first; i < 4 * (first + count); ++i) {
      const uint64_t a = ptx::advanced(x, i / 4 * kTokenPanelBytes + i % 4 * 32);
      const uint64_t b = ptx::advanced(w, i / 4 * kWeightPanelBytes + i % 4 * 32);
      i > 4 * first ? ptx::wgmma_bytes<true>(products, a, b)
                    : ptx::wgmma_bytes<false>(products, a, b);
    }
    ptx::commit_wgmmas();
  }

  JAXGGML_FN void free_tokens() {
    if (ptx::elect_one()) ptx::arrive(tokens_.free());
    tokens_.advance();
  }

  JAXGGML_FN void free_weights() {
    const uint32_t lane = threadIdx.x % 32;
    if constexpr (kBytes == Bytes::kInt8) {
      ptx::arrive(weights_.free());
      if (lane == (blockIdx.x + 1) % kCluster) ptx::arrive_in_cluster(weights_.free(), lane);
    } else if (lane < kCluster) {
      ptx::arrive_in_cluster(weights_.free(), lane);
    }
    weights_.advance();
  }

  const GemmPass& pass_;
  Ring tokens_, weights_;
};

template <Bytes kBytes>
__global__ void __launch_bounds__(kThreads, 1) wgmma_gemm(const __grid_constant__ GemmPass pass) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  // The first two loader warps serve the warpgroup with their number.
  const uint32_t warp = ptx::uniform(threadIdx.x / 32), loader = warp - 4 * kWarpgroups;
  const uint32_t warpgroup = warp < 4 * kWarpgroups ? warp / 4 : loader % kWarpgroups;
  const RingShape of_weights{0, kChunkPanels * kWeightPanelBytes, kWeightSlots};
  const RingShape of_tokens{kTokensOffset + warpgroup * kTokenRingBytes,
                            kChunkPanels * kTokenPanelBytes, kTokenSlots};
  const uint32_t barriers = shared_start() + kBarriersOffset;
  const Ring weights(of_weights, barriers),
      tokens(of_tokens, barriers + (1 + warpgroup) * kRingBarrierBytes);
  if (loader <= kWarpgroups && ptx::elect_one()) {
    loader < kWarpgroups ? tokens.init(1, 4) : weights.init(1, kWeightReaders<kBytes>);
    ptx::publish_barriers();
  }
  __syncthreads();
  ptx::sync_cluster();
  // The pack kernel let this one start only when all before it had ended, so FP8 weights are there.
  if (kBytes == Bytes::kInt8 || loader != kWarpgroups) {
    ptx::wait_for_previous_kernel();
    ptx::let_next_kernel_start();
  }

  if (warp >= 4 * kWarpgroups) {
    ptx::shrink_registers<24>();
    if (loader < kWarpgroups && ptx::elect_one()) load_tokens(pass, tokens, warpgroup);
    if (loader == kWarpgroups && ptx::elect_one()) load_weights<kBytes>(pass, weights);
  } else {
    ptx::grow_registers<240>();
    Warpgroup<kBytes> own(pass, tokens, weights);
    for_each_tile<kCluster>(pass, [&](const GemmTile& tile, uint32_t rank) JAXGGML_INLINE {
      own.run(tile, first_token_of(rank, warpgroup) + warp % 4 * 16);
    });
  }
#else
  __trap();  // The host never chooses what the card lacks.
#endif
}

}  // namespace

GemmKernel wgmma_gemm_kernel(Bytes bytes) {
  const auto function = bytes == Bytes::kInt8  ? wgmma_gemm<Bytes::kInt8>
                        : bytes == Bytes::kFp8 ? wgmma_gemm<Bytes::kFp8>
                                               : wgmma_gemm<Bytes::kTiledFp8>;
  return {reinterpret_cast<const void*>(function), kThreads, kSharedBytes, kCluster, kCluster};
}

}  // namespace jaxggml::cuda
