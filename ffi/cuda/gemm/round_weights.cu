// Brings blocks into the form that the int8 GEMM reads. A warp takes four chunks of each of a few
// rows in turn, and each of its lanes decodes one run of them.
#include "cuda/format_sizes.h"
#include "cuda/gemm/pass.h"
#include "cuda/gemm/rotation.cuh"
#include "cuda/launch.h"
#include "cuda/loaded_blocks.cuh"
#include "cuda/registers.cuh"
#include "formats/list.h"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kWarps = 4, kWarpRows = 4;
constexpr uint32_t kWarpColumns = 32 * kRunValues, kWarpChunks = kWarpColumns / kChunkColumns;
constexpr uint32_t kRunVectors = kRunValues / 8;
constexpr uint32_t kMostWarpBytes = 1088;

struct Slab : WeightSlab {
  FastDivisor row_warps;
  FastDivisor rows;  // Of each matrix.
  uint32_t warp_bytes;
};

struct Slabs {
  uint32_t first_blocks[kMostJoinedProducts];
  Slab slabs[kMostJoinedProducts];
  bool waits_last;
};

struct Staged {
  // There is room for a misaligned start, and for a last word that decoding reads.
  alignas(16) uint8_t blocks[kWarpRows][kMostWarpBytes + 32];
  // One row's values in bfloat16. The spare vector keeps lanes on different banks.
  uint4 runs[32][kRunVectors + 1];
};

// As `value_of`, but for an error of a thousandth of the scale, which saves an instruction.
template <Blocked F>
JAXGGML_FN float near_value_of(const Run& run, int i) {
  if constexpr (!F::kSmallScales) return value_of<F>(run, i);
  constexpr uint32_t kLift = F::kSigned ? 128 : 0;
  const float lifted = bits_as<float>(
      permute(run.codes.words[i / 4] ^ kLift * 0x01010101, 0x47000000, 0x7404 + i % 4 * 16));
  const float scale = run.scale[i / F::kGroup], min = F::kHasMin ? run.min[i / F::kGroup] : 0;
  return fmaf(lifted, scale, fmaf(-(0x1p15f + kLift + F::kZero), scale, -min));
}

class RowRounder {
 public:
  // Starts fetching the blocks. `row` counts within the slab, and `part` within a row.
  JAXGGML_FN RowRounder(const Slab& slab, Staged& staged, uint32_t matrix, uint32_t row,
                        uint32_t part)
      : slab_(slab),
        staged_(staged),
        row_(matrix * slab.to.pitch_rows + row),
        first_chunk_(part * kWarpChunks),
        columns_(slab.from.columns - part * kWarpColumns),
        from_(slab.from.row(matrix, slab.first_row + row) + part * slab.warp_bytes) {
    const uint32_t bytes = min(slab.warp_bytes, slab.from.row_bytes - part * slab.warp_bytes);
#pragma unroll
    for (uint32_t i = 0; i < kWarpRows; ++i) {
      const uint8_t* first = from_ + i * slab.from.row_bytes - skipped(i);
      const uint32_t end = skipped(i) + bytes;
#pragma unroll 1
      for (uint32_t at = lane() * 16; at < end; at += 32 * 16)
        ptx::copy_16(ptx::shared_address(staged.blocks[i]) + at, first + at, min(end - at, 16u));
    }
    ptx::commit_copies();
  }

  template <Blocked F>
  JAXGGML_FN void run() const {
    static_assert(kWarpColumns / F::kValues * F::kBytes <= kMostWarpBytes);
    auto* codes = reinterpret_cast<uint2*>(slab_.to.data + row_ * slab_.to.row_bytes +
                                           first_chunk_ * kChunkColumns) +
                  lane();
    float own_scale = 0;
    ptx::wait_for_copies<0>();
#pragma unroll 1
    for (uint32_t row = 0; row < kWarpRows; ++row, codes += slab_.to.row_bytes / sizeof(uint2)) {
      __syncwarp();
      decode<F>(row);
      __syncwarp();
#pragma unroll
      for (uint32_t i = 0; i < kWarpChunks; ++i) {
        const RoundedChunk chunk =
            rotation_(staged_.runs[8 * i + lane() / kRunVectors][lane() % kRunVectors]);
        if (i * kChunkColumns < columns_) codes[32 * i] = chunk.codes;
        if (lane() == i * kWarpRows + row) own_scale = chunk.scale;
      }
    }
    const uint32_t chunk = lane() / kWarpRows;
    if (chunk < kWarpChunks && chunk * kChunkColumns < columns_)
      slab_.to.scales[(first_chunk_ + chunk) * slab_.to.rows + row_ + lane() % kWarpRows] =
          own_scale * Rotation::kShrinkage;
  }

 private:
  JAXGGML_FN static uint32_t lane() { return threadIdx.x % 32; }

  // Copies move aligned chunks of 16 bytes, so they take this much of what comes before a row
  // along.
  JAXGGML_FN uint32_t skipped(uint32_t row) const {
    return (uint32_t(reinterpret_cast<uintptr_t>(from_)) + row * slab_.from.row_bytes) % 16;
  }

  // Past the row's end, there are zeros.
  template <Blocked F>
  JAXGGML_FN void decode(uint32_t row) const {
    using Bytes = SharedBytes<F::kBytes>;
    const Bytes bytes(staged_.blocks[row], skipped(row) + lane() / F::kRuns * F::kBytes);
    Run run = F::decode(Block<Bytes>{bytes, F::grid()}, lane() % F::kRuns);
    if (lane() * kRunValues >= columns_) run.scale[0] = run.scale[1] = run.min[0] = run.min[1] = 0;
    const auto pair = [&](int i) {
      return bfloat_pair(near_value_of<F>(run, i), near_value_of<F>(run, i + 1));
    };
#pragma unroll
    for (int i = 0; i < kRunValues; i += 8)
      staged_.runs[lane()][i / 8] = {pair(i), pair(i + 2), pair(i + 4), pair(i + 6)};
  }

  const Slab& slab_;
  Staged& staged_;
  const uint32_t row_, first_chunk_, columns_;
  const uint8_t* const from_;
  const Rotation rotation_;
};

// It is a template only because nvcc then lets `visit_format` call a device function.
template <class Rounder>
__global__ void __launch_bounds__(32 * kWarps, 7) round_blocks(const __grid_constant__ Slabs all) {
  __shared__ Staged of_warps[kWarps];
  ptx::let_next_kernel_start();
  const uint32_t index = part_of(all.first_blocks, blockIdx.x),
                 warp = ptx::uniform(threadIdx.x / 32);
  const Slab& slab = all.slabs[index];
  const auto [number, part] =
      slab.row_warps.divmod((blockIdx.x - all.first_blocks[index]) * kWarps + warp);
  const auto [matrix, row] = slab.rows.divmod(number * kWarpRows);
  if (!all.waits_last) ptx::wait_for_previous_kernel();
  if (matrix < uint32_t(slab.from.count)) {
    const Rounder rounder(slab, of_warps[warp], matrix, row, part);
    visit_format(slab.from.type, [&]<class F>(F) JAXGGML_INLINE {
      if constexpr (Blocked<F>) rounder.template run<F>();
    });
  }
  // One thread block is enough for this kernel's end to imply that of the one before.
  if (blockIdx.x == gridDim.x - 1) ptx::wait_for_previous_kernel();
}

}  // namespace

void round_weights(std::span<const WeightSlab> slabs, bool beside, const Queue& queue) {
  Slabs all{.waits_last = beside};
  std::ranges::fill(all.first_blocks, UINT32_MAX);
  uint32_t blocks = 0;
  for (size_t i = 0; i < slabs.size(); ++i) {
    const auto& [from, first_row, to] = slabs[i];
    const FormatSizes format = sizes_of(from.type);
    const uint32_t row_warps = ceil_div<uint32_t>(from.columns, kWarpColumns);
    const uint32_t rows = std::min(to.pitch_rows, from.rows - first_row);
    all.slabs[i] = {slabs[i], row_warps, rows, kWarpColumns / format.values * format.bytes};
    all.first_blocks[i] = blocks,
    blocks += ceil_div(from.count * rows / kWarpRows * row_warps, kWarps);
  }
  const auto* kernel = reinterpret_cast<const void*>(round_blocks<RowRounder>);
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = dim3(blocks), .threads = 32 * kWarps, .early = queue.early()},
         queue.stream, all);
}

}  // namespace jaxggml::cuda
