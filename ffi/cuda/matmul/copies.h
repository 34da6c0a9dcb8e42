// Sizes and tensor maps for copying parts of weight rows to shared memory.
#pragma once

#include <cuda.h>

#include "core/problems.h"

namespace jaxggml::cuda {

// Decoding reads up to a word past a slot's rows, and slots must stay aligned for the TMA.
inline constexpr int kSlotGapBytes = 128;

// The aligned 16-byte chunks that cover one of a row's parts, wherever that starts.
int row_chunks(const Stack& stack, int part_bytes);

// An odd count of chunks keeps neighbouring rows on different banks.
inline int row_pitch(int chunks) { return 16 * (chunks | 1); }

// Whether the TMA can cut boxes from the stack.
bool fits_boxes(const Stack& stack);

// The stack as rows of words, for boxes of `rows` rows of `pitch` bytes.
CUtensorMap boxes_of(const Stack& stack, uint32_t pitch, uint32_t rows, bool swizzled = false);

}  // namespace jaxggml::cuda
