// What a thread block of a tiled kernel does of one split.
#pragma once

#include "cuda/attention/splits.cuh"

namespace jaxggml::cuda {

struct TileWork {
  Split split;
  uint32_t head, first_row;
  Steps steps;
  Extent seen_by_any, seen_by_all;  // Of the tile's rows, before the mask and the bias.

  TileWork() = default;

  JAXGGML_FN TileWork(const AttentionPass& pass, const Split& own, uint32_t tile_rows)
      : split(own) {
    // Later rows see more, so they go first, and the cheapest fill the last wave.
    const auto [tile, in_round] = pass.round.heads.divmod(gridDim.x - 1 - blockIdx.x);
    head = pass.round.first_head + in_round;
    first_row = tile * tile_rows;
    const uint32_t last_row = min(first_row + tile_rows, pass.rows_of(own.window)) - 1;
    steps = own.for_rows(pass, first_row, last_row);
    const int32_t first = pass.token_of(first_row), last = pass.token_of(last_row);
    const Extent of_first = own.window.seen_by(first, first),
                 of_last = own.window.seen_by(last, last);
    seen_by_any = own.window.seen_by(first, last);
    seen_by_all = {of_last.first, min(of_first.end, of_last.end)};
  }

  // Whether a page that some row would see is missing. All lanes of a warp ask together.
  JAXGGML_FN bool has_gaps(const AttentionPass& pass) const {
    const Pages& pages = pass.pages;
    const uint32_t first = max(seen_by_any.first, steps.first << pass.step_log2);
    const uint32_t end = min(seen_by_any.end, steps.end << pass.step_log2);
    if (!pages.table || first >= end) return false;
    const uint32_t owner = pass.owner_of(split.sequence),
                   last = pages.size.divmod(end - 1).quotient;
    bool found = false;
#pragma unroll 4
    for (uint32_t i = pages.size.divmod(first).quotient + threadIdx.x % 32; i <= last; i += 32) {
      found |= !pages.has(pages.page_at(owner, i));
    }
    return __any_sync(~0u, found);
  }
};

}  // namespace jaxggml::cuda
