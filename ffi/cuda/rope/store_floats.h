// The quicker of rope_store's two kernels.
#pragma once

#include "core/rope_store.h"
#include "cuda/queue.h"

namespace jaxggml::cuda {

// Whether the caches hold plain floats, and the heads suit it.
bool stores_floats(const RopeStore& problem);
void rope_store_floats(const RopeStore& problem, const Queue& queue);

}  // namespace jaxggml::cuda
