// The order in which a thread block takes its work, and the rings that hand that work over.
#pragma once

#include "cuda/matmul/pass.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {

// One split of one tile.
struct Item : TokenTiles::Tile {
  uint32_t token_tile;
  uint32_t first_row;
  uint32_t split;
  uint32_t first_stage;
  uint32_t stages;
};

JAXGGML_FN uint32_t cluster_rank(const MatmulPass& pass) { return blockIdx.x & (pass.cluster - 1); }

// Items that run together cover a band of a few token tiles, so both operands stay in the L2.
JAXGGML_FN Item item_at(const MatmulPass& pass, uint32_t index) {
  constexpr uint32_t kBand = 4;
  const uint32_t tile = index / pass.splits, split = index % pass.splits;
  const uint32_t band_start = tile / (kBand * pass.row_tiles) * kBand;
  const uint32_t in_band = tile - band_start * pass.row_tiles;
  const uint32_t width = min(kBand, pass.tiles.count - band_start);
  const uint32_t token_tile = band_start + in_band % width;
  const uint32_t row_tile = in_band / width * pass.cluster + cluster_rank(pass);
  const uint32_t first_stage = split * pass.split_stages;
  return {pass.tiles[token_tile],
          token_tile,
          row_tile * (pass.product.gate.data ? kTileRows / 2 : kTileRows),
          split,
          first_stage,
          min(pass.split_stages, pass.stages - first_stage)};
}

// Thread blocks are persistent, so one item's copies overlap the end of the item before.
JAXGGML_FN void for_each_item(const MatmulPass& pass, auto work) {
  const uint32_t shift = pass.cluster - 1;
#pragma unroll 1
  for (uint32_t i = blockIdx.x >> shift; i < pass.items; i += gridDim.x >> shift) {
    work(item_at(pass, i));
  }
}

// One thread's place in a ring. Each slot has two barriers: one says it is full, the other free.
class Ring {
 public:
  static constexpr int kBarrierBytes = 16 * kMostSlots;

  JAXGGML_FN Ring(const RingShape& shape, uint32_t barriers) : shape_(shape), barriers_(barriers) {}

  // For one warp to call.
  JAXGGML_FN void init(uint32_t fillers, uint32_t readers) const {
    const uint32_t lane = threadIdx.x % 32;
    if (lane < 2 * kMostSlots) ptx::init_barrier(barriers_ + 8 * lane, lane % 2 ? readers : fillers);
  }

  JAXGGML_FN uint32_t offset() const { return shape_.offset + slot_ * shape_.slot_bytes; }
  JAXGGML_FN uint32_t full() const { return barriers_ + 16 * slot_; }
  JAXGGML_FN uint32_t free() const { return full() + 8; }

  JAXGGML_FN void wait_until_full() const { ptx::wait_for_barrier(full(), lap_); }
  JAXGGML_FN void wait_until_free() const { ptx::wait_for_barrier(free(), lap_ ^ 1); }

  JAXGGML_FN void advance() {
    if (++slot_ == shape_.slots) slot_ = 0, lap_ ^= 1;
  }

 private:
  const RingShape& shape_;
  const uint32_t barriers_;
  uint32_t slot_ = 0, lap_ = 0;
};

}  // namespace jaxggml::cuda
