// Unpacks the live part of a cache once, for all the thread blocks of the tiled kernel.
#include "cuda/attention/cache_reader.cuh"
#include "cuda/attention/splits.cuh"
#include "cuda/launch.h"
#include "cuda/mma_ptx.cuh"

namespace jaxggml::cuda {
namespace {

using Reader = CacheReader<kPackStep, __nv_bfloat16, ChunkCopier<kPackStep>>;

class Packer {
 public:
  JAXGGML_FN Packer(const TiledPass& pass, uint32_t sequence, uint32_t head, uint32_t position)
      : pass_(pass), sequence_(sequence), head_(head), position_(position) {}

  JAXGGML_FN void run() const {
    Reader keys = reader_of(pass_.k, pass_.area.k), values = reader_of(pass_.v, pass_.area.v);
    values.fetch(0);
    keys.fetch(0);

    // Within each 32 columns, chunk i takes pair i of every chunk. That gives each thread of the
    // tiled kernel eight neighbouring results.
    uint32_t spoilt = 0;
    values.wait();
    write(values, pass_.values, &spoilt, [&](uint32_t row, uint32_t chunk, uint32_t chunks, int) {
      const auto pair = [&](uint32_t i) {
        const uint32_t source = (chunk & ~3) + i;
        return source < chunks ? shared_at<uint32_t>(row + 16 * source + chunk % 4 * 4) : 0;
      };
      return uint4{pair(0), pair(1), pair(2), pair(3)};
    });
    // Where values were scrubbed the key becomes NaN, which shows in just the rows that see it.
    keys.wait();
    write(keys, pass_.keys, nullptr, [&](uint32_t row, uint32_t chunk, uint32_t chunks, int index) {
      uint4 words = chunk < chunks ? shared_at<uint4>(row + 16 * chunk) : uint4{};
      if (spoilt >> index & 1) words.x = ~0u;
      return words;
    });
  }

 private:
  JAXGGML_FN Reader reader_of(const Stack& stack, const CacheSlot& slot) const {
    const Source source{stack, slot, shared_start() + threadIdx.x / 32 * pass_.area.bytes,
                        sequence_ * pass_.capacity + position_, head_};
    return {source, ChunkCopier<kPackStep>(source), pass_.area.unpacked};
  }

  JAXGGML_FN void write(const Reader& reader, const Packed& packed, uint32_t* spoilt,
                        auto chunk_at) const {
    constexpr uint32_t kTilePanels = Reader::kColumns / kPanelColumns;
    const uint32_t lane = threadIdx.x % 32;
    Tile tile{};
    uint32_t chunks = 0;
#pragma unroll 1
    for (uint32_t panel = 0; panel < packed.panels; ++panel) {
      if (const uint32_t first = panel * kPanelColumns; panel % kTilePanels == 0) {
        chunks = first < reader.columns() ? reader.columns_from(first) / 8 : 0;
        if (chunks) tile = reader.tile(first);
        if (chunks && spoilt) *spoilt |= reader.scrub_tile(tile, first);
      }
      auto* to =
          reinterpret_cast<uint4*>(pass_.packed_at(packed, sequence_, head_, panel, position_));
#pragma unroll
      for (uint32_t row = lane / 8, i = 0; i < kPackStep / 4; ++i, row += 4) {
        to[8 * row + swizzle(lane % 8, row)] = chunk_at(
            tile.address + row * tile.pitch, panel % kTilePanels * 8 + lane % 8, chunks, row);
      }
    }
  }

  const TiledPass& pass_;
  const uint32_t sequence_, head_, position_;
};

// blockIdx.y is the sequence. Warps take its heads and positions in turn.
__global__ void __launch_bounds__(32 * kPackWarps)
    pack_steps(const __grid_constant__ TiledPass pass) {
  ptx::let_next_kernel_start();
  const uint32_t sequence = pass.round.first_sequence + blockIdx.y;
  const Steps steps =
      steps_over(pass.window_of(sequence).seen_by(0, pass.tokens - 1), pass.step_log2);
  for (uint32_t task = blockIdx.x * kPackWarps + threadIdx.x / 32;;
       task += gridDim.x * kPackWarps) {
    const auto [index, head] = pass.round.heads.divmod(task);
    const uint32_t position = (steps.first << pass.step_log2) + index * kPackStep;
    if (position >= steps.end << pass.step_log2) break;
    Packer(pass, sequence, pass.round.first_head + head, position).run();
  }
}

}  // namespace

void pack_cache(const TiledPass& pass, const Card& card, cudaStream_t stream) {
  const uint32_t sequences = pass.round.end_sequence - pass.round.first_sequence;
  const uint32_t tasks = pass.packed_positions / kPackStep * pass.round.heads.count;
  const dim3 grid(
      std::min(ceil_div(tasks, kPackWarps), ceil_div(4u * card.multiprocessors, sequences)),
      sequences);
  const auto* kernel = reinterpret_cast<const void*>(pack_steps);
  const int bytes = kPackWarps * pass.area.bytes;
  allow_shared_bytes(kernel, card.shared_bytes);
  prefer_max_shared_memory(kernel);
  launch(kernel, {grid, 32 * kPackWarps, bytes}, stream, pass);
}

}  // namespace jaxggml::cuda
