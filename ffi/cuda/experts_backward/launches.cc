// Launches the products of the experts' backward pass, each after a sort of its jobs.
#include "cuda/card.h"
#include "cuda/context.h"
#include "cuda/experts_backward/pass.h"
#include "ops/blocks.h"
#include "steps/expert_outer_products.h"
#include "steps/transposed_mul_mat_id.h"

namespace jaxggml::cuda {
namespace {

size_t sorting_bytes(const auto& step) {
  return SortedJobs::of(step, kGradientTile).workspace_bytes();
}

SortedJobs sorted_jobs(const auto& step, const Queue& queue) {
  const Workspace workspace = workspace_of(step.workspace);
  require_aligned({workspace.data});
  require_workspace(sorting_bytes(step) <= workspace.bytes);
  SortedJobs sorted = SortedJobs::of(step, kGradientTile);
  sort_jobs(sorted, workspace.data, queue);
  return sorted;
}

void start(const void* (*kernel_for)(bool), int64_t tiles, int shared_bytes, const auto& product,
           const Queue& queue) {
  const void* kernel = kernel_for(Card::current(queue.path).has_wgmma);
  allow_shared_bytes(kernel, shared_bytes);
  prefer_max_shared_memory(kernel);
  launch(kernel, {dim3(narrow(tiles)), kGradientThreads, shared_bytes, queue.early()}, queue.stream,
         product);
}

}  // namespace

uint32_t outer_tiles(const OuterProducts& products) {
  return narrow(int64_t{ceil_div(products.left.columns, kGradientTile)} *
                ceil_div(products.right.columns, kGradientTile));
}

void sum_outer_products(const OuterProducts& products, const Queue& queue) {
  require_aligned({products.left.values.data, products.right.values.data, products.out.data});
  const SortedJobs& sorted = products.sorted;
  const int64_t sums =
      sorted.is_routed ? sorted.experts : ceil_div(sorted.count, products.split_jobs);
  start(outer_kernel, sums * outer_tiles(products), kOuterSlots * kGradientSlotBytes, products,
        queue);
}

size_t workspace_bytes(const TransposedMulMatIdStep& step) { return sorting_bytes(step); }

void run(const TransposedMulMatIdStep& step, const Context& context) {
  require(!step.exact && !step.w.bias, "this product is not for the tensor cores");
  require_aligned({step.w.data.data, step.x.data, step.y.data});
  const SortedJobs sorted = sorted_jobs(step, context.queue);
  const BlockSize block = block_size(step.w.type);
  const TransposedProduct product{sorted,
                                  JobRows::of(step.x, sorted.count),
                                  stack_of(step.w),
                                  step.y.output(),
                                  uint32_t(block.values),
                                  uint32_t(block.bytes)};
  start(transposed_kernel, sorted.tile_count() * ceil_div<int64_t>(step.size.K, kGradientTile),
        kTransposedSharedBytes, product, context.queue.then(Start::kEarly));
}

size_t workspace_bytes(const ExpertOuterProductsStep& step) { return sorting_bytes(step); }

void run(const ExpertOuterProductsStep& step, const Context& context) {
  const SortedJobs sorted = sorted_jobs(step, context.queue);
  sum_outer_products({sorted, JobRows::of(step.left, sorted.count),
                      JobRows::of(step.right, sorted.count), step.y.output()},
                     context.queue.then(Start::kEarly));
}

}  // namespace jaxggml::cuda
