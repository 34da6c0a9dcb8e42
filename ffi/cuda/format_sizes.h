// The sizes of a format, for the code that plans launches.
#pragma once

#include <cstdint>

namespace jaxggml::cuda {

// The values of a row of blocks that one lane decodes at a time, where memory sets the time.
inline constexpr int kSpanValues = 256;

// A span of more bytes would take too many registers, and is loaded in two parts.
inline constexpr int kMostLoadedBytes = 224;

struct FormatSizes {
  uint32_t values, bytes;  // Of a block.
  uint32_t grid_bytes = 0, grid_entry_bytes = 0;
  bool is_slow_to_decode = false;

  bool is_blocked() const { return values > 1; }
};

FormatSizes sizes_of(int32_t type);

}  // namespace jaxggml::cuda
