// Launches the lockstep kernel.
#pragma once

#include "cuda/attention/lockstep/pass.h"

namespace jaxggml::cuda {

// False, with nothing launched, if the work does not suit this kernel. With a `store`, that
// includes rotating the queries and writing the caches first.
bool attend_in_lockstep(const AttentionPass& common, const RopeStore* store, Workspace workspace,
                        const Card& card, const Queue& queue);

}  // namespace jaxggml::cuda
