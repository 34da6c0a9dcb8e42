// The problems of rope and rope_store.
#pragma once

#include "core/rope_store.h"
#include "steps/rope.h"
#include "steps/rope_store.h"

namespace jaxggml {

Rope problem_of(const RopeStep& step);
RopeStore problem_of(const RopeStoreStep& step);

}  // namespace jaxggml
