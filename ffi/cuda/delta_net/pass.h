// The contract between the delta net's kernels and the host code that launches them.
//
// Short sequences go token by token, in float32. Long ones go in *chunks* on the tensor cores. In a
// chunk, token i adds k[i] · d[i]ᵀ to the state S, and its *correction* d[i] depends on the earlier
// ones. With S as it is at the chunk's start, and a row for each token:
//
//   E = V - from_start ∘ K S
//   D = solver · E
//   O = from_start ∘ Q S + mixer · E
//   S = from_start[last] S + Kᵀ (to_end ∘ D)
//
// `from_start` and `to_end` are the decays between each token and the chunk's ends. They and the
// triangular matrices `solver` and `mixer` do not depend on S. So one kernel prepares them for all
// chunks at once, and a second carries S through each sequence's chunks.
//
// O takes E rather than D, because the corrections of similar keys mostly cancel each other. Summed
// after rounding to bfloat16, they would give ten times the squared error.
#pragma once

#include "core/recurrent.h"
#include "cuda/card.h"
#include "cuda/panel.h"
#include "cuda/ring.h"

namespace jaxggml::cuda {

inline constexpr uint32_t kChunkTokens = 64;
inline constexpr uint32_t kChunkKeyColumns = 128;  // Narrower heads are padded with zeros.
inline constexpr uint32_t kMostDeltaKeyColumns = 256;
// In both ways, a warp holds this many columns of a state, which need nothing from the others.
inline constexpr uint32_t kStripColumns = 16;

// What is prepared for a chunk. The matrices are bfloat16, in panels.
struct KeyHeadChunk {
  uint8_t keys[2 * kChunkTokens * kChunkKeyColumns], queries[sizeof keys];
};

struct ValueHeadChunk {
  uint8_t transposed_solver[2 * kChunkTokens * kChunkTokens];
  uint8_t transposed_mixer[sizeof transposed_solver];
  float from_start[kChunkTokens], to_end[kChunkTokens];
};

struct DeltaPass : DeltaNet {
  uint32_t chunked_from;         // The fewest tokens that make a sequence long.
  uint32_t chunks;               // That the workspace has room for.
  FastDivisor row_chunks;        // Of each sequence, unless they are ragged.
  KeyHeadChunk* key_chunks;      // [chunks, key heads]
  ValueHeadChunk* value_chunks;  // [chunks, heads]
  RingShape ring;
  Start start;
};

// The sequences that are not long, and the padding.
void step_tokens(const DeltaPass& pass, const Queue& queue);

void prepare_chunks(const DeltaPass& pass, const Queue& queue);
void scan_chunks(DeltaPass pass, const Card& card, const Queue& queue);

}  // namespace jaxggml::cuda
