// Launches the products of the experts' backward pass, each after a sort of its jobs.
#include "cuda/card.h"
#include "cuda/context.h"
#include "cuda/experts_backward/pass.h"
#include "ops/blocks.h"
#include "steps/expert_outer_products.h"
#include "steps/transposed_mul_mat_id.h"

namespace jaxggml::cuda {
namespace {

SortedJobs counts_of(const auto& step) {
  return {step.ids.template as<const int32_t>(), uint32_t(narrow(step.ids.count)),
          uint32_t(narrow(step.size.experts))};
}

size_t bytes_of(const SortedJobs& sorted) {
  return (size_t{sorted.tile_count()} + sorted.experts + 1) * sizeof(JobRange) +
         sorted.count * sizeof(uint32_t);
}

SortedJobs sort(const auto& step, const Queue& queue) {
  SortedJobs sorted = counts_of(step);
  const Workspace workspace = workspace_of(step.workspace);
  require_aligned({workspace.data});
  require_workspace(bytes_of(sorted) <= workspace.bytes);
  sorted.tiles = reinterpret_cast<JobRange*>(workspace.data);
  sorted.of_experts = sorted.tiles + sorted.tile_count();
  sorted.jobs = reinterpret_cast<uint32_t*>(sorted.of_experts + sorted.experts + 1);
  sort_jobs(sorted, queue);
  return sorted;
}

JobRows rows_of(const Array& values, const Array& ids) {
  require_aligned({values.data});
  const int32_t columns = narrow(values.shape.back());
  return {values.input(), uint32_t(columns), uint32_t(ids.count / (values.count / columns))};
}

int64_t tiles_in(int64_t size) { return ceil_div<int64_t>(size, kGradientTile); }

void start(const void* (*kernel_for)(bool), int64_t tiles, const auto& product,
           const Queue& queue) {
  require_aligned({product.out.data});
  const void* kernel = kernel_for(Card::current(queue.path).has_wgmma);
  allow_shared_bytes(kernel, kGradientSharedBytes);
  const bool early = queue.then(Start::kEarly).early();
  launch(kernel, {dim3(narrow(tiles)), kGradientThreads, kGradientSharedBytes, early}, queue.stream,
         product);
}

}  // namespace

size_t workspace_bytes(const TransposedMulMatIdStep& step) { return bytes_of(counts_of(step)); }

void run(const TransposedMulMatIdStep& step, const Context& context) {
  require(!step.exact && !step.w.bias, "this product is not for the tensor cores");
  require_aligned({step.w.data.data});
  const TransposedProduct product{sort(step, context.queue), rows_of(step.x, step.ids),
                                  stack_of(step.w), step.y.output()};
  start(transposed_kernel, product.sorted.tile_count() * tiles_in(step.size.K), product,
        context.queue);
}

size_t workspace_bytes(const ExpertOuterProductsStep& step) { return bytes_of(counts_of(step)); }

void run(const ExpertOuterProductsStep& step, const Context& context) {
  const OuterProducts product{sort(step, context.queue), rows_of(step.left, step.ids),
                              rows_of(step.right, step.ids), step.y.output()};
  start(outer_kernel, step.size.experts * tiles_in(step.size.N) * tiles_in(step.size.K), product,
        context.queue);
}

}  // namespace jaxggml::cuda
