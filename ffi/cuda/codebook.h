// A codebook's place in shared memory, where each of its entries may be repeated.
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/format_sizes.h"

namespace jaxggml::cuda {

struct SharedCodebook {
  uint32_t offset;
  uint32_t bytes;  // Zero if the format has none.
  uint32_t pitch;  // From one entry to the next.
  uint32_t entry_words;
};

// With as many copies as `room` holds, up to one for each lane that looks up at the same time.
inline SharedCodebook shared_codebook(const FormatSizes& format, uint32_t offset, uint32_t room) {
  if (!format.grid_bytes) return {};
  const uint32_t entry = format.grid_entry_bytes;
  const uint32_t most = std::bit_floor(std::min(room / format.grid_bytes, 128 / entry));
  const uint32_t copies = most * entry >= 64 ? most : 1;  // Fewer would hardly collide less.
  return {offset, copies * format.grid_bytes, copies * entry, entry / 4};
}

}  // namespace jaxggml::cuda
