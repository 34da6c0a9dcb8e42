// The order of the activations in a panel.
//
// A token's part of a panel is eight chunks of four words, swizzled as `wgmma` expects. Each of a
// row's four threads has weights for eight of those words. For `mma`, which reads them itself,
// thread t's are chunks 2t and 2t + 1. For `wgmma`, they are interleaved: word t of every chunk.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/matmul/pass.h"
#include "cuda/mma_ptx.cuh"

namespace jaxggml::cuda {

// Where a token has its i-th chunk, counted through all panels.
JAXGGML_FN uint4* chunk_at(const Panels& panels, const Slot& slot, uint32_t i) {
  uint8_t* row = panels.at(slot.tile, i / 8) + slot.in_tile * kPanelBytes;
  return reinterpret_cast<uint4*>(row) + swizzle(i % 8, slot.in_tile);
}

// For bfloat16: the first of the two columns in a word of that chunk.
JAXGGML_FN uint32_t column_in(const Panels& panels, uint32_t chunk, uint32_t word) {
  const uint32_t thread = panels.interleaved ? word : chunk % 8 / 2;
  const uint32_t pair = panels.interleaved ? chunk % 8 : chunk % 2 * 4 + word;
  // The thread's columns before this one are whole fragments, and a part of one.
  const uint32_t before = chunk / 8 * 16 + 2 * pair, part = before & (panels.fragment_values - 1);
  return 4 * (before - part) + thread * panels.fragment_values + part;
}

// The other way round: where a token has that column.
JAXGGML_FN uint16_t* value_at(const Panels& panels, const Slot& slot, uint32_t column) {
  const uint32_t shift = __ffs(panels.fragment_values) - 1, thread = (column >> shift) % 4;
  const uint32_t before = column >> (shift + 2) << shift | (column & (panels.fragment_values - 1));
  const uint32_t pair = before % 16 / 2;
  const uint32_t chunk = before / 16 * 8 + (panels.interleaved ? pair : 2 * thread + pair / 4);
  const uint32_t word = panels.interleaved ? thread : pair % 4;
  return reinterpret_cast<uint16_t*>(chunk_at(panels, slot, chunk)) + 2 * word + column % 2;
}

}  // namespace jaxggml::cuda
