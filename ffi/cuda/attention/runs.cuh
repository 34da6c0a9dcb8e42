// Lets a warp bring a run of kPackStep positions from the cache to the tiled kernels' panels.
#pragma once

#include "cuda/attention/cache_reader.cuh"
#include "cuda/mma_ptx.cuh"

namespace jaxggml::cuda {

inline constexpr uint32_t kTwoNans = ~0u;  // In either 16-bit type.

class RunReader {
 public:
  static constexpr uint32_t kPadding = ~0u;

  // In place of a missing page, it reads the cache's first run.
  JAXGGML_FN RunReader(const Stack& stack, const CacheSlot& slot, const WarpArea& area,
                       uint32_t address, int32_t cell, uint32_t head)
      : RunReader({stack, slot, address, cell == Pages::kNoCell ? 0u : cell, head}, area.unpacked) {
  }

  JAXGGML_FN void fetch() const { reader_.fetch(0); }
  JAXGGML_FN void wait() { reader_.wait(); }

  // Writes the run's rows of each panel to `rows_of(panel)`. Chunk i of a row is `arrange(i,
  // chunk)`, where `chunk` gives the address of one of the row's chunks, or kPadding.
  //
  // The first `value_panels` hold values, and are scrubbed. Where that clears a position, `spoilt`
  // gets its bit, and its key becomes NaN, which shows in just the rows that see it.
  JAXGGML_FN void write(uint32_t panels, uint32_t value_panels, uint32_t& spoilt, auto rows_of,
                        auto arrange) const {
    constexpr uint32_t kTilePanels = Reader::kColumns / kPanelColumns;
    const uint32_t lane = threadIdx.x % 32;
    Tile tile{};
    uint32_t chunks = 0;
#pragma unroll 1
    for (uint32_t panel = 0; panel < panels; ++panel) {
      if (const uint32_t first = panel * kPanelColumns; panel % kTilePanels == 0) {
        chunks = first < reader_.columns() ? reader_.columns_from(first) / 8 : 0;
        if (chunks) tile = reader_.tile(first);
        if (chunks && panel < value_panels) spoilt |= reader_.scrub_tile(tile, first);
      }
      uint4* to = rows_of(panel);
#pragma unroll
      for (uint32_t row = lane / 8, i = 0; i < kPackStep / 4; ++i, row += 4) {
        uint4 words = arrange(panel % kTilePanels * 8 + lane % 8, [&](uint32_t chunk) {
          return chunk < chunks ? tile.address + row * tile.pitch + 16 * chunk : kPadding;
        });
        if (panel >= value_panels && spoilt >> row & 1) words.x = kTwoNans;
        to[8 * row + swizzle(lane % 8, row)] = words;
      }
    }
  }

  // With the columns in their own order.
  JAXGGML_FN void write(uint32_t panels, uint32_t value_panels, uint32_t& spoilt,
                        auto rows_of) const {
    write(panels, value_panels, spoilt, rows_of, [](uint32_t i, auto chunk) {
      return chunk(i) != kPadding ? shared_at<uint4>(chunk(i)) : uint4{};
    });
  }

 private:
  using Copier = ChunkCopier<kPackStep>;
  using Reader = CacheReader<kPackStep, __nv_bfloat16, Copier>;

  JAXGGML_FN RunReader(const Source& source, uint32_t unpacked)
      : reader_(source, Copier(source), unpacked) {}

  Reader reader_;
};

}  // namespace jaxggml::cuda
