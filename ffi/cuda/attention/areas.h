// Lays out a warp's shared memory, and chooses how the cache gets through it.
#pragma once

#include <optional>

#include "cuda/attention/pass.h"

namespace jaxggml::cuda {

inline constexpr uint32_t kSlotAlignment = 128;  // For the TMA.

WarpArea stream_area(const Attention& attention, const StreamKernel& kernel);
WarpArea pack_area(const Attention& attention);

// For a direct kernel: the type of a cache that it can multiply as it is, and for any other, the
// area of a warp that unpacks it to bfloat16.
std::optional<Factors> copied_type(const Attention& attention);
WarpArea unpacking_area(const Attention& attention);

bool cache_fits_boxes(const Stack& cache);
CUtensorMap cache_boxes(const Stack& cache, const CacheSlot& slot, uint32_t step);
CUtensorMap panel_boxes(const Stack& cache);  // For a direct kernel.

}  // namespace jaxggml::cuda
