// The quicker of rope_store's two kernels.
#pragma once

#include <optional>

#include "core/rope_store.h"
#include "cuda/queue.h"

namespace jaxggml::cuda {

// Where those heads go, unless they are encoded on the way.
std::optional<OutputFloats> plain_floats(const RopeStore& problem, RopeStore::Kind kind);

// Whether the caches hold plain floats, and the heads suit it.
bool stores_floats(const RopeStore& problem);
void rope_store_floats(const RopeStore& problem, const Queue& queue);

}  // namespace jaxggml::cuda
