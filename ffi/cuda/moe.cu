// moe on CUDA: two products, then a kernel that adds each token's experts in the order of its ids.
#include <algorithm>

#include "cuda/card.h"
#include "cuda/expert_sum.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 128;

// blockIdx.x picks the token, and a thread takes kCount columns of outputs of type T. The second
// bound leaves it enough registers to load all the experts' rows at once, and lets a matvec start
// beside it.
template <class T, int kCount>
__global__ void __launch_bounds__(kThreads, 8)
    sum_experts(const __grid_constant__ ExpertBlock block) {
  ptx::let_next_kernel_start();
  const uint32_t width = block.down.up.rows;
  for (uint32_t column = (blockIdx.y * kThreads + threadIdx.x) * kCount; column < width;
       column += gridDim.y * kThreads * kCount)
    add_experts<T, kCount>(block, blockIdx.x, column);
}

template <class T>
void launch_adding(const ExpertBlock& block, bool early, cudaStream_t stream) {
  const uint32_t width = block.down.up.rows, count = width % 4 ? 1 : 4;
  const auto* kernel =
      reinterpret_cast<const void*>(count == 1 ? sum_experts<T, 1> : sum_experts<T, 4>);
  prefer_max_shared_memory(kernel);
  const dim3 grid(block.tokens, std::min(ceil_div(width, count * kThreads), 1024u));
  launch(kernel, {.grid = grid, .threads = kThreads, .early = early}, stream, block);
}

// The tensor cores' epilogues know only a GLU of two products, so one without a gate comes here.
__global__ void __launch_bounds__(kThreads) activate(const __grid_constant__ Product product) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  const uint32_t rows = product.up.rows;
  for (uint32_t row = threadIdx.x; row < rows; row += kThreads) {
    const uint64_t at = uint64_t{blockIdx.x} * rows + row;
    const float h = InputFloats{product.out.data, product.out.type}[at];
    product.out.store(at, product.glu(h, product.activation == Activation::kPlain ? 1 : h));
  }
}

}  // namespace

void multiply_experts(const ExpertBlock& block, Workspace workspace, const Queue& queue) {
  if (block.shared_hidden.jobs)
    throw std::invalid_argument("only the matvec takes a shared expert");
  if (block.hidden.gate.data) return gated_experts(block.hidden, block.down, workspace, queue);
  const Queue later = queue.then(Start::kReadAhead);
  matmul(block.hidden, workspace, queue);
  const auto* kernel = reinterpret_cast<const void*>(activate);
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = dim3(block.hidden.jobs), .threads = kThreads, .early = later.early()},
         queue.stream, block.hidden);
  matmul(block.down, workspace, later);
}

void moe(const ExpertBlock& block, bool tensor_cores, Workspace workspace, const Queue& queue,
         const Routing* routing) {
  const FloatType outputs = block.down.out.type;
  if (outputs == FloatType::kF16) throw std::invalid_argument("experts' outputs cannot be float16");
  // The first kernel lets no other start before the ids and weights are written.
  const Queue later = queue.then(Start::kReadAhead);
  if (tensor_cores) {
    multiply_experts(block, workspace, queue);
  } else if (block.shared_hidden.jobs) {
    matvec({{block.hidden, block.shared_hidden}}, {.routing = routing}, workspace, queue);
    matvec({{block.down, block.shared_down}}, {}, workspace, later);
  } else {
    matvec({&block.hidden, 1}, {.routing = routing}, workspace, queue);
    matvec({&block.down, 1}, {}, workspace, later);
  }
  const auto add = outputs == FloatType::kF32 ? launch_adding<float> : launch_adding<__nv_bfloat16>;
  add(block, later.early(), queue.stream);
}

}  // namespace jaxggml::cuda
