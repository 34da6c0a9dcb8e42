// Runs a plan as a chain of kernels, each of which may overlap the one before.
#pragma once

#include "cuda/context.h"
#include "plan/plan.h"

namespace jaxggml::cuda {

using Launches = std::span<const Plan<Step>::Launch>;

// `queue` is for the first kernel.
void run_chain(Launches launches, const Binder& bound, const Queue& queue);

}  // namespace jaxggml::cuda
