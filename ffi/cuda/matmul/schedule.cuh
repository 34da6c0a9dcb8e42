// The order in which the tiled kernel's thread blocks take their work items.
#pragma once

#include "cuda/matmul/pass.h"
#include "cuda/ring.cuh"

namespace jaxggml::cuda {

// One split of one tile.
struct Item : TokenTile {
  uint32_t first_row;
  uint32_t split;
  uint32_t first_stage;
  uint32_t stages;
};

JAXGGML_FN uint32_t cluster_rank(const MatmulPass& pass) { return blockIdx.x & (pass.cluster - 1); }

// Items that run together cover a band of a few token tiles, so both operands stay in the L2.
JAXGGML_FN Item item_at(const MatmulPass& pass, uint32_t width, uint32_t token_tiles,
                        uint32_t index) {
  const auto [tile, split] = pass.splits.divmod(index);
  const auto [band, in_band] = pass.band_items.divmod(tile);
  const uint32_t band_start = band * pass.band.count;
  const uint32_t left = token_tiles - band_start, first_stage = split * pass.split_stages;
  const auto [rows, tokens] = left >= pass.band.count
                                  ? pass.band.divmod(in_band)
                                  : FastDivisor::Result{in_band / left, in_band % left};
  return {pass.tiles.at(width, band_start + tokens),
          (rows * pass.cluster + cluster_rank(pass)) * pass.tile_rows, split, first_stage,
          min(pass.split_stages, pass.stages - first_stage)};
}

// Thread blocks are persistent, so one item's copies overlap the end of the item before. They take
// the items in turn, widest first, which leaves the cheapest to fill the last wave.
class Turns {
 public:
  JAXGGML_FN explicit Turns(const MatmulPass& pass)
      : pass_(pass), next_(blockIdx.x >> (pass.cluster - 1)) {}

  JAXGGML_FN void take(uint32_t width, auto work) {
    const uint32_t token_tiles = pass_.tiles.count_of(width);
    const uint32_t items = token_tiles * pass_.token_tile_items;
#pragma unroll 1
    for (; next_ < items; next_ += gridDim.x >> (pass_.cluster - 1)) {
      work(item_at(pass_, width, token_tiles, next_));
    }
    next_ -= items;
  }

 private:
  const MatmulPass& pass_;
  uint32_t next_;
};

JAXGGML_FN void for_each_item(const MatmulPass& pass, auto work) {
  Turns turns(pass);
#pragma unroll 1
  for (int width = pass.tiles.widest; width >= 0; --width) turns.take(width, work);
}

// Each slot of weights comes with four tile scales: those of the stage's first and second 128
// columns for the lower rows, then those for the upper rows.
JAXGGML_FN uint32_t tile_scales_offset(const MatmulPass& pass, const Ring& weights) {
  return pass.shared.tile_scales + kTileScaleBytes * weights.slot();
}

}  // namespace jaxggml::cuda
