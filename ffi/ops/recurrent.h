// The problems of ssm_conv and gated_delta_net.
#pragma once

#include "core/recurrent.h"
#include "steps/gated_delta_net.h"
#include "steps/ssm_conv.h"

namespace jaxggml {

Convolution problem_of(const SsmConvStep& step);
DeltaNet problem_of(const GatedDeltaNetStep& step);

}  // namespace jaxggml
