// The problems that the products' steps stand for.
#pragma once

#include "core/problems.h"
#include "ops/blocks.h"
#include "steps/fp8_matmul.h"
#include "steps/fp8_matmul_id.h"
#include "steps/moe.h"
#include "steps/mul_mat.h"
#include "steps/mul_mat_id.h"

namespace jaxggml {

// On the tensor cores, moe has room for its hidden activations in multiples of this.
inline constexpr int64_t kHiddenRoomColumns = 512;

Product problem_of(const MulMatStep& step);
Product problem_of(const MulMatIdStep& step);
Fp8Product problem_of(const Fp8MatmulStep& step);
Fp8Product problem_of(const Fp8MatmulIdStep& step);
ExpertBlock problem_of(const MoeStep& step);

template <class Step>
std::vector<Workspace> workspaces_of(std::span<const Step> steps) {
  std::vector<Workspace> workspaces;
  for (const Step& step : steps) workspaces.push_back(workspace_of(step.workspace));
  return workspaces;
}

template <class Step>
std::vector<Product> problems_of(std::span<const Step> steps) {
  std::vector<Product> products;
  for (const Step& step : steps) products.push_back(problem_of(step));
  return products;
}

}  // namespace jaxggml
