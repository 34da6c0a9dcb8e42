// Hands each step's problem to its CUDA kernels, and says how much workspace those need.
#include "cuda/attention/attend.h"
#include "cuda/context.h"
#include "cuda/gemm/gemm.h"
#include "cuda/operations.h"
#include "cuda/soft_max/soft_max.h"
#include "ops/attention.h"
#include "ops/blocks.h"
#include "ops/conversions.h"
#include "ops/products.h"
#include "ops/recurrent.h"
#include "ops/rope.h"
#include "ops/rows.h"

namespace jaxggml::cuda {
namespace {

// `used` is the number of ids of each token, or 0 without ids.
size_t product_workspace(const auto& step, const Blocks& w, const Blocks& gate, int64_t rows,
                         int64_t jobs, int64_t used) {
  const ProductSize size{jobs,
                         used,
                         w.matrices,
                         rows,
                         w.columns,
                         w.type,
                         gate ? std::optional(gate.type) : std::nullopt};
  if (step.eight_bits) return gemm_workspace(size);
  return step.tensor_cores ? matmul_workspace(size) : matvec_workspace(size);
}

size_t batched_workspace(const auto& s) {
  if (s.exact && s.tensor_cores) return 0;
  return product_workspace(s, s.w, s.gate, s.size.N, s.size.G * s.size.M, 0);
}

size_t routed_workspace(const auto& s) {
  const int64_t used = s.size.used;
  return product_workspace(s, s.w, s.gate, s.size.N, s.size.T * used, used);
}

void multiply(const auto& step, const Context& c) {
  const Workspace workspace = workspace_of(step.workspace);
  if (step.eight_bits) return gemm({{problem_of(step)}}, nullptr, {{workspace}}, c.queue);
  if (step.tensor_cores) return matmul(problem_of(step), workspace, c.queue);
  matvec({{problem_of(step)}}, c.around, workspace, c.queue);
}

}  // namespace

size_t workspace_bytes(const MulMatStep& step) { return batched_workspace(step); }
void run(std::span<const MulMatStep> steps, const Context& c) {
  if (steps.size() == 1) return multiply(steps[0], c);
  if (!steps[0].tensor_cores)
    return matvec(problems_of(steps), c.around, workspace_of(steps[0].workspace), c.queue);
  if (steps[0].eight_bits) return gemm(problems_of(steps), nullptr, workspaces_of(steps), c.queue);
  joint_matmul(problems_of(steps), workspaces_of(steps), c.queue);
}

size_t workspace_bytes(const MulMatIdStep& step) { return routed_workspace(step); }
void run(const MulMatIdStep& step, const Context& c) { multiply(step, c); }

size_t workspace_bytes(const Fp8MatmulStep& step) { return batched_workspace(step); }
void run(std::span<const Fp8MatmulStep> steps, const Context& c) {
  const Fp8Product first = problem_of(steps[0]);
  if (steps.size() == 1 && !steps[0].eight_bits)
    return matmul(first, workspace_of(steps[0].workspace), c.queue);
  gemm(problems_of(steps), &first.activations, workspaces_of(steps), c.queue);
}

size_t workspace_bytes(const Fp8MatmulIdStep& step) { return routed_workspace(step); }
void run(const Fp8MatmulIdStep& step, const Context& c) {
  const Fp8Product product = problem_of(step);
  gemm({{product}}, &product.activations, {{workspace_of(step.workspace)}}, c.queue);
}

size_t workspace_bytes(const MoeStep& s) {
  const int64_t used = s.size.used, jobs = s.size.T * used;
  const Blocks& first = s.gate_up ? s.gate_up : s.up;
  return std::max(product_workspace(s, first, s.gate, s.size.F, jobs, used),
                  product_workspace(s, s.down, {}, s.size.K, jobs, used));
}
void run(const MoeStep& step, const Context& c) {
  static_assert(panel_bytes_per_token(1) == 2 * kHiddenRoomColumns);
  moe(problem_of(step), step.tensor_cores, workspace_of(step.workspace), c.queue);
}

size_t workspace_bytes(const FlashAttnStep& step) {
  return attention_workspace(size_of(step), step.exact);
}
void run(const FlashAttnStep& step, const Context& c) {
  attend(problem_of(step), workspace_of(step.workspace), c.queue);
}

size_t workspace_bytes(const GatedDeltaNetStep& step) {
  return delta_net_workspace(problem_of(step));
}
void run(const GatedDeltaNetStep& step, const Context& c) {
  delta_net(problem_of(step), workspace_of(step.workspace), c.queue);
}

size_t workspace_bytes(const SoftMaxStep& s) { return soft_max_workspace(s.size.rows, s.size.S); }
void run(const SoftMaxStep& step, const Context& c) {
  soft_max(problem_of(step), workspace_of(step.workspace), c.queue.path, c.queue.stream);
}

size_t workspace_bytes(const SetRowsStep& s) {
  return encode_workspace(s.ids.count / s.size.writes, s.size.writes);
}
void run(const SetRowsStep& step, const Context& c) {
  encode(problem_of(step), workspace_of(step.workspace), c.queue.path, c.queue.stream);
}

void run(const QuantizeStep& step, const Context& c) {
  encode(problem_of(step), {}, c.queue.path, c.queue.stream);
}

void run(const DequantizeStep& step, const Context& c) { decode(problem_of(step), c.queue.stream); }
void run(const GetRowsStep& step, const Context& c) { decode(problem_of(step), c.queue.stream); }
void run(const RmsNormStep& step, const Context& c) { rms_norm({{problem_of(step)}}, c.queue); }
void run(const RopeStep& step, const Context& c) { rope(problem_of(step), c.queue); }
void run(const SsmConvStep& step, const Context& c) { ssm_conv(problem_of(step), c.queue); }
void run(const RopeStoreStep& step, const Context& c) { rope_store(problem_of(step), c.queue); }
void run(const RouteStep& step, const Context& c) { route(problem_of(step), c.queue); }

}  // namespace jaxggml::cuda
