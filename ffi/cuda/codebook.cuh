// Brings the codebook of a format that is known only at run time to shared memory.
#pragma once

#include "cuda/codebook.h"
#include "cuda/ptx.cuh"
#include "formats/list.h"

namespace jaxggml::cuda {

// By the whole thread block, whose threads must then wait for their copies and for each other.
JAXGGML_FN void start_copying_codebook(int32_t type, SharedCodebook book, uint8_t* shared) {
  const uint32_t* from = nullptr;
  visit_format(type, [&]<class F>(F) {
    if constexpr (Blocked<F>) from = F::kGridBytes ? F::grid() : from;
  });
  if (book.pitch < 16) {
    for (uint32_t at = 16 * threadIdx.x; at < book.bytes; at += 16 * blockDim.x)
      ptx::copy_16(ptx::shared_address(shared) + book.offset + at, from + at / 4);
    return ptx::commit_copies();
  }
  // A thread repeats one entry at a time. Neighbouring ones start on different banks.
  const uint32_t last = book.entry_words - 1;
#pragma unroll 2
  for (uint32_t entry = threadIdx.x; entry * book.pitch < book.bytes; entry += blockDim.x) {
    const uint32_t low = from[entry * book.entry_words],
                   high = from[entry * book.entry_words + last];
    uint8_t* const to = shared + book.offset + entry * book.pitch;
#pragma unroll 4
    for (uint32_t at = 0; at < book.pitch; at += 16)
      *reinterpret_cast<uint4*>(to + ((at + 16 * threadIdx.x) & (book.pitch - 1))) = {low, high,
                                                                                      low, high};
  }
}

// The copy that a lane reads.
JAXGGML_FN Grid grid_in(const uint8_t* shared, SharedCodebook book) {
  const uint32_t own = 4 * threadIdx.x * book.entry_words & (book.pitch - 1);
  return {ptx::shared_address(shared) + book.offset + own, book.pitch};
}

}  // namespace jaxggml::cuda
