// The problems that the products' steps stand for.
#pragma once

#include "core/problems.h"
#include "steps/fp8_matmul.h"
#include "steps/moe.h"
#include "steps/mul_mat.h"
#include "steps/mul_mat_id.h"

namespace jaxggml {

Product problem_of(const MulMatStep& step);
Product problem_of(const MulMatIdStep& step);
Fp8Product problem_of(const Fp8MatmulStep& step);
ExpertBlock problem_of(const MoeStep& step);

std::vector<Product> problems_of(std::span<const MulMatStep> steps);

}  // namespace jaxggml
