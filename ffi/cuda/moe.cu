// moe on CUDA: two products, then a kernel that adds each token's experts in the order of its ids.
#include <algorithm>

#include "cuda/card.h"
#include "cuda/floats.cuh"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 128;
constexpr uint32_t kExpertsAtOnce = 8;

// blockIdx.x picks the token, and a thread takes kCount columns of outputs of type T. The second
// bound leaves it enough registers to load all the experts' rows at once, and lets a matvec start
// beside it.
template <class T, int kCount>
__global__ void __launch_bounds__(kThreads, 8)
    add_experts(const __grid_constant__ ExpertBlock block) {
  ptx::let_next_kernel_start();
  const Product& down = block.down;
  const uint32_t width = down.up.rows, used = down.set_size.count, first_job = blockIdx.x * used;
  const auto* outputs = static_cast<const T*>(down.out.data) + uint64_t{first_job} * width;

  for (uint32_t column = (blockIdx.y * kThreads + threadIdx.x) * kCount; column < width;
       column += gridDim.y * kThreads * kCount) {
    const uint64_t at = uint64_t{blockIdx.x} * width + column;
    float sums[kCount] = {};
    Residual::Bits residuals[kCount];
    uint32_t shared_results[kCount], shared_weight;
    for (uint32_t first = 0; first < used; first += kExpertsAtOnce) {
      const auto slot = [&](uint32_t i) { return min(first + i, used - 1); };
      float weights[kExpertsAtOnce];
      block.weights.specialize([&](InputFloats given) {
#pragma unroll
        for (uint32_t i = 0; i < kExpertsAtOnce; ++i) {
          const float weight = given[first_job + slot(i)];
          const uint32_t id = down.ids[first_job + slot(i)];
          weights[i] = id < uint32_t(down.up.count) ? weight : 0;
        }
      });
      ptx::wait_for_previous_kernel();
      Values<T, kCount> rows[kExpertsAtOnce];
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        residuals[i] = block.residual.at(at + i);
        shared_results[i] = block.shared_result.data ? block.shared_result.bits(at + i) : 0;
      }
      shared_weight = block.shared_weight_bits(blockIdx.x);
#pragma unroll
      for (uint32_t i = 0; i < kExpertsAtOnce; ++i) {
        const T* from = outputs + uint64_t{slot(i)} * width + column;
        rows[i] = *reinterpret_cast<const Values<T, kCount>*>(from);
      }
#pragma unroll
      for (uint32_t i = 0; i < kExpertsAtOnce * kCount; ++i) {
        const uint32_t expert = i / kCount;
        if (first + expert < used) {
          sums[i % kCount] += weights[expert] * rows[expert][i % kCount];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kCount && block.shared_result.data; ++i) {
      sums[i] +=
          block.shared_weight_from(shared_weight) * block.shared_result.widen(shared_results[i]);
    }
    Values<float, kCount> results;
#pragma unroll
    for (int i = 0; i < kCount; ++i) results.values[i] = block.residual.add(residuals[i], sums[i]);
    store_floats(block.out, at, results);
  }
}

template <class T>
void launch_adding(const ExpertBlock& block, bool early, cudaStream_t stream) {
  const uint32_t width = block.down.up.rows, count = width % 4 ? 1 : 4;
  const auto* kernel =
      reinterpret_cast<const void*>(count == 1 ? add_experts<T, 1> : add_experts<T, 4>);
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

void multiply_on_tensor_cores(const ExpertBlock& block, Workspace workspace, const Queue& queue) {
  if (block.shared_hidden.jobs)
    throw std::invalid_argument("only the matvec takes a shared expert");
  const Queue later = queue.then(Start::kReadAhead);
  matmul(block.hidden, workspace, queue);
  if (block.hidden.activation != Activation::kNone) {
    const auto* kernel = reinterpret_cast<const void*>(activate);
    prefer_max_shared_memory(kernel);
    launch(kernel, {.grid = dim3(block.hidden.jobs), .threads = kThreads, .early = later.early()},
           queue.stream, block.hidden);
  }
  matmul(block.down, workspace, later);
}

}  // namespace

void moe(const ExpertBlock& block, bool tensor_cores, Workspace workspace, const Queue& queue,
         const Routing* routing) {
  const FloatType outputs = block.down.out.type;
  if (outputs == FloatType::kF16) throw std::invalid_argument("experts' outputs cannot be float16");
  // The first kernel lets no other start before the ids and weights are written.
  const Queue later = queue.then(Start::kReadAhead);
  if (tensor_cores) {
    multiply_on_tensor_cores(block, workspace, queue);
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
