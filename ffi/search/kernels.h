#pragma once

#include "lanes/lanes.h"
#include "search/problem.h"

namespace jaxggml::inline JAXGGML_TARGET::search {

SearchKernels kernels_of(int32_t type);

}  // namespace jaxggml::inline JAXGGML_TARGET::search
