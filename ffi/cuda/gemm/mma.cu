// The 8-bit GEMM for cards without `wgmma`. Four thread blocks share a tile. Each has 128 of its
// tokens and 128 of its rows, which all threads copy a panel at a time, and a warp multiplies 32
// tokens by two bands of 32 rows.
#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/ptx.cuh"
#include "cuda/shared.cuh"
#include "cuda/swizzled_tile.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 256, kTileBlocks = 4;
constexpr uint32_t kBlockSize = 128;  // Tokens, and rows.
constexpr uint32_t kGroups = kBandRows / kGroupRows;
constexpr uint32_t kStages = 3;  // As many as the smallest card has room for.

using Panel = SwizzledTile<kBlockSize>;
constexpr uint32_t kStageBytes = 2 * Panel::kPanelBytes;

// A warp's two bands are neighbours or, with a gate, the same rows of both matrices. This is where
// one starts within the tile.
JAXGGML_FN uint32_t first_row_of(const GemmTile& tile, uint32_t block, uint32_t band) {
  const uint32_t pair = block / 2 * 2 + band / 2;
  return (tile.part.second_half ? 2 * pair + band % 2 : pair) * kBandRows;
}

// A thread copies 16 bytes from every 32nd token, and from one row of each band.
class Copier {
 public:
  JAXGGML_FN Copier(const GemmPass& pass, const GemmTile& tile, uint32_t block)
      : pass_(pass), tile_(tile), first_token_(block % 2 * kBlockSize + place()) {
    const uint32_t in_band =
        tile.part.order.row_of(place() / 2, place() / 16) + place() / 8 % 2 * 2 + place() % 2;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const ByteRows& from = tile.part.halves[i % 2];
      const uint32_t row =
          min(tile.byte_row(0) + first_row_of(tile, block, i) + in_band, from.rows - 1);
      rows_[i] = from.data + uint64_t{row} * from.row_bytes + threadIdx.x % 8 * 16;
    }
  }

  JAXGGML_FN void copy(uint32_t panel) const {
    const uint32_t stage = shared_start() + panel % kStages * kStageBytes,
                   first = panel * kPanelBytes;
    const bool has_columns = first + threadIdx.x % 8 * 16 < tile_.part.halves[0].row_bytes;
    const uint8_t* tokens =
        pass_.panels.at(tile_, panel) + first_token_ * kPanelBytes + threadIdx.x % 8 * 16;
#pragma unroll
    for (int i = 0; i < 4 && panel < pass_.panels.per_tile; ++i) {
      const uint32_t skipped = i * kBandRows * kPanelBytes;
      ptx::copy_16_if(first_token_ + i * kBandRows < tile_.tokens,
                      stage + skipped + 16 * threadIdx.x, tokens + skipped);
      ptx::copy_16(
          stage + Panel::kPanelBytes + skipped + Panel::offset_of(place(), threadIdx.x % 8),
          rows_[i] + (has_columns ? first : 0), has_columns ? 16 : 0);
    }
    ptx::commit_copies();
  }

 private:
  JAXGGML_FN static uint32_t place() { return threadIdx.x / 8; }

  const GemmPass& pass_;
  const GemmTile& tile_;
  const uint32_t first_token_;
  const uint8_t* rows_[4];
};

// Adds one panel's products, for two sets of 16 tokens.
template <class Sum>
JAXGGML_FN void multiply(GroupSums<Sum> (&products)[2][2 * kGroups], const Copier& copier,
                         uint32_t panel) {
  ptx::wait_for_copies<kStages - 2>();
  __syncthreads();
  copier.copy(panel + kStages - 1);
  const uint32_t warp = threadIdx.x / 32, stage = shared_start() + panel % kStages * kStageBytes;
  const Panel tokens{stage}, weights{stage + Panel::kPanelBytes};
#pragma unroll
  for (int column = 0; column < kPanelColumns; column += 16) {  // It counts pairs of bytes.
    uint32_t x[2][4];
#pragma unroll
    for (int set = 0; set < 2; ++set) tokens.load(x[set], warp % 4 * 32 + 16 * set, column);
#pragma unroll
    for (int rows = 0; rows < 4; ++rows) {
      uint32_t w[4];
      weights.load_right(w, warp / 4 * 64 + 16 * rows, column);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Sum* to = products[i / 2][rows].values + i % 2 * 4;
        if constexpr (std::is_integral_v<Sum>)
          ptx::mma_int8(to, x[i / 2], w + i % 2 * 2);
        else
          ptx::mma<Factors::kFp8>(to, x[i / 2], w + i % 2 * 2);
      }
    }
  }
}

template <Bytes kBytes>
JAXGGML_FN void run_block(const GemmPass& pass, const GemmTile& tile, uint32_t block) {
  const uint32_t warp = threadIdx.x / 32, first_token = block % 2 * kBlockSize + warp % 4 * 32;
  if (block % 2 * kBlockSize >= tile.tokens) return;
  const auto row_of = [&](int half) { return first_row_of(tile, block, warp / 4 * 2 + half); };
  const Copier copier(pass, tile, block);
  __syncthreads();  // The last tile's stages have been read.
  for (uint32_t panel = 0; panel < kStages - 1; ++panel) copier.copy(panel);

  GemmEpilogue<kGroups>::Sums sums[2] = {};
  if constexpr (kBytes == Bytes::kInt8) {
#pragma unroll 1
    for (uint32_t chunk = 0; chunk < pass.chunks; ++chunk) {
      const ChunkScales scales[] = {{pass, tile, first_token, chunk},
                                    {pass, tile, first_token + 16, chunk}};
      Four rows[2 * kGroups];
#pragma unroll
      for (int i = 0; i < 2 * kGroups; ++i) {
        const ByteRows& own = tile.part.halves[i / kGroups];
        const uint32_t row = tile.byte_row(0) + row_of(i / kGroups) +
                             tile.part.order.row_of(threadIdx.x, i % kGroups);
        rows[i] = load_floats<4>({own.scales}, chunk * own.rows + row);
      }
      GroupSums<int> products[2][2 * kGroups] = {};
#pragma unroll
      for (uint32_t i = 0; i < kChunkPanels; ++i)
        multiply(products, copier, kChunkPanels * chunk + i);
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i)
        scales[i % 2].add(sums[i % 2][i / 2], products[i % 2][i / 2], rows[i / 2]);
    }
  } else {
#pragma unroll 1
    for (uint32_t panel = 0; panel < pass.panels.per_tile; ++panel) {
      const float scales[] = {tile_scale(tile, 0, tile.row + row_of(0), panel),
                              tile_scale(tile, 1, tile.row + row_of(1), panel)};
      GroupSums<float> products[2][2 * kGroups] = {};
      multiply(products, copier, panel);
#pragma unroll
      for (int i = 0; i < 4 * kGroups; ++i) {
        sums[i % 2][i / 2].each([&](float& sum, int token, int row) {
          sum += products[i % 2][i / 2].at(token, row) * scales[i / 2 / kGroups];
        });
      }
    }
  }
#pragma unroll
  for (int set = 0; set < 2; ++set) {
    const GemmEpilogue<kGroups> epilogue(pass, tile, first_token + 16 * set, row_of(0));
    epilogue.apply_scales_and_biases(sums[set]);
    epilogue.store(sums[set]);
  }
}

template <Bytes kBytes>
__global__ void __launch_bounds__(kThreads, 1) mma_gemm(const __grid_constant__ GemmPass pass) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
#if __CUDA_ARCH__ < 890
  if constexpr (kBytes != Bytes::kInt8)
    __trap();  // The host never chooses what the card lacks.
  else
#endif
    for_each_tile<kTileBlocks>(pass, [&](const GemmTile& tile, uint32_t block)
                                         JAXGGML_INLINE { run_block<kBytes>(pass, tile, block); });
}

}  // namespace

GemmKernel mma_gemm_kernel(Bytes bytes) {
  const auto function = bytes == Bytes::kInt8 ? mma_gemm<Bytes::kInt8> : mma_gemm<Bytes::kTiledFp8>;
  return {reinterpret_cast<const void*>(function), kThreads, kStages * kStageBytes, kTileBlocks, 1};
}

}  // namespace jaxggml::cuda
