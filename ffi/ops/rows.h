// The problems of the steps that work on one row at a time.
#pragma once

#include "core/problems.h"
#include "core/soft_max.h"
#include "steps/rms_norm.h"
#include "steps/route.h"
#include "steps/soft_max.h"

namespace jaxggml {

Normalizing problem_of(const RmsNormStep& step);
Routing problem_of(const RouteStep& step);
SoftMax problem_of(const SoftMaxStep& step);

}  // namespace jaxggml
