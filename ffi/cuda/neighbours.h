// What a product knows of the other steps in its plan.
#pragma once

#include "core/problems.h"

namespace jaxggml::cuda {

struct Neighbours {
  const Product* next;  // The next `mul_mat`, if no experts come before it.
  bool has_experts;
  const Routing* routing;  // What gives its ids, if that has not run yet.
};

}  // namespace jaxggml::cuda
