// Loads a span, the part of a row that one thread decodes, from shared memory into registers.
#pragma once

#include "cuda/loaded_blocks.cuh"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {

// The spans of one row that one lane takes: `first`, `first + step` and so on, up to `columns`.
struct LaneSpans {
  const uint8_t* row;
  uint32_t columns;
  uint32_t first;
  uint32_t step;
};

// Neighbouring lanes read neighbouring spans. At two small blocks each, their stride is mostly an
// odd number of words, which avoids bank conflicts.
template <Blocked F, int kBlocks = F::kValues == kRunValues ? 2 : 1>
struct Span : LoadedBlocks<F, kBlocks> {
  using LoadedBlocks<F, kBlocks>::LoadedBlocks;
  static constexpr int kRuns = kBlocks * F::kRuns;
  static constexpr int kValues = kBlocks * F::kValues;

  // A row with an odd number of blocks ends in half a span, and what follows it may be anything.
  JAXGGML_FN static bool in_row(int span, int run, int columns) {
    return run < F::kRuns || (span + 1) * kValues <= columns;
  }
};

}  // namespace jaxggml::cuda
