// Finds the sequences that go in chunks, and where the workspace has those.
#pragma once

#include "cuda/delta_net/pass.h"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {

struct LongSequence {
  uint32_t sequence;
  TokenRange tokens;
  uint32_t first_chunk, chunks;  // It has none if it is not long.
  uint32_t rank;                 // How many long ones come before it.

  JAXGGML_FN TokenRange tokens_of(uint32_t chunk) const {
    const uint32_t skipped = (chunk - first_chunk) * kChunkTokens;
    return {tokens.first + skipped, min(tokens.count - skipped, +kChunkTokens)};
  }
};

JAXGGML_FN uint32_t chunks_in(const DeltaPass& pass, TokenRange tokens) {
  return tokens.count >= pass.chunked_from ? ceil_div(tokens.count, +kChunkTokens) : 0;
}

// Calls `visit` for each long sequence that is `wanted`, in all lanes of a warp together. If the
// sequences have a row each, only the `candidate` can be wanted.
JAXGGML_FN void for_long_sequences(const DeltaPass& pass, uint32_t candidate, auto wanted,
                                   auto visit) {
  const TokenLayout& layout = pass.layout;
  const uint32_t lane = threadIdx.x % 32;
  const uint32_t end = layout.is_ragged ? layout.sequences : candidate + 1;
  uint32_t base = layout.is_ragged ? 0 : candidate;
  uint32_t chunks_before = base * pass.row_chunks.count, long_before = base;
#pragma unroll 1
  for (; base < end; base += 32) {
    LongSequence own{base + lane};
    if (own.sequence < end) own.tokens = layout.live(own.sequence);
    own.chunks = chunks_in(pass, own.tokens);
    own.first_chunk = chunks_before + scan_warp(own.chunks) - own.chunks;
    const uint32_t are_long = __ballot_sync(~0u, own.chunks > 0);
    own.rank = long_before + __popc(are_long & ((1u << lane) - 1));
    // Only starts that decrease can make more chunks than there is room for.
    const bool exists = own.chunks > 0 && own.first_chunk + own.chunks <= pass.chunks;
    chunks_before = min(chunks_before + __reduce_add_sync(~0u, own.chunks), pass.chunks);
    long_before += __popc(are_long);
#pragma unroll 1
    for (uint32_t chosen = __ballot_sync(~0u, exists && wanted(own)); chosen;
         chosen &= chosen - 1) {
      const auto its = [&](uint32_t field) { return __shfl_sync(~0u, field, __ffs(chosen) - 1); };
      visit(LongSequence{its(own.sequence),
                         {its(own.tokens.first), its(own.tokens.count)},
                         its(own.first_chunk),
                         its(own.chunks)});
    }
  }
}

}  // namespace jaxggml::cuda
