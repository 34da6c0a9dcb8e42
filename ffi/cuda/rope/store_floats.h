// The quicker of rope_store's two kernels.
#pragma once

#include "core/rope_store.h"
#include "cuda/queue.h"

namespace jaxggml::cuda {

// False, with nothing launched, unless the caches hold plain floats and the heads suit it.
bool rope_store_floats(const RopeStore& problem, const Queue& queue);

}  // namespace jaxggml::cuda
