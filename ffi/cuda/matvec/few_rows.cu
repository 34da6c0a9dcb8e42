// Products of a few rows of floats, such as a router's. They are all latency, so a whole thread
// block takes each row, and has its weights in registers before the activations exist.
#include "cuda/floats.cuh"
#include "cuda/launch.h"
#include "cuda/matvec/few_rows.h"
#include "cuda/matvec/pass.h"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"
#include "formats/types/bf16.h"
#include "formats/types/f16.h"
#include "formats/types/f32.h"

namespace jaxggml::cuda {
namespace {

// Beyond these, the matvec's thread blocks do better, since each reads the activations for many
// rows.
constexpr int32_t kMostRows = 512;

constexpr uint32_t kEights = 2;  // Of each thread.
constexpr uint32_t kMostThreads = kOnePassColumns / (8 * kEights);

using Eight = Values<float, 8>;

// The products' rows follow each other in blockIdx.x, and y is the job.
struct Arguments {
  uint32_t first_blocks[kMostJoinedPasses];
  Start start;
  Product products[kMostJoinedPasses];
};

__host__ JAXGGML_FN FloatType float_type_of(const Stack& stack) {
  return stack.type == F32::kId   ? FloatType::kF32
         : stack.type == F16::kId ? FloatType::kF16
                                  : FloatType::kBF16;
}

// Past the row's end, a thread repeats its first columns.
JAXGGML_FN void load_own(Eight (&own)[kEights], InputFloats from, uint64_t row, uint32_t columns) {
  from.specialize([&](InputFloats known) {
#pragma unroll
    for (uint32_t i = 0; i < kEights; ++i) {
      const uint32_t column = 8 * (i * blockDim.x + threadIdx.x);
      own[i] = load_floats<8>(known, row * columns + (column < columns ? column : 0));
    }
  });
}

__global__ void __launch_bounds__(kMostThreads, 2)
    multiply_rows(const __grid_constant__ Arguments a) {
  __shared__ float2 of_warps[kMostThreads / 32];
  ptx::let_next_kernel_start();
  if (a.start == Start::kEarly) ptx::wait_for_previous_kernel();
  uint32_t index = 0;
#pragma unroll
  for (int i = 1; i < kMostJoinedPasses; ++i) index += blockIdx.x >= a.first_blocks[i];
  const Product& product = a.products[index];
  const Stack& up = product.up;
  const uint32_t row = blockIdx.x - a.first_blocks[index], job = blockIdx.y, columns = up.columns;
  const uint32_t matrix = product.set_size.divmod(job).quotient;
  const uint64_t at = uint64_t{job} * up.rows + row;

  Eight weights[kEights], x[kEights];
  load_own(weights, {up.row(matrix, row), float_type_of(up)}, 0, columns);
  const RowTerms terms = up.terms(matrix, row);
  if (product.norm.gain.data) {
    load_own(x, product.norm.gain, 0, columns);
#pragma unroll
    for (uint32_t i = 0; i < 8 * kEights; ++i) weights[i / 8].values[i % 8] *= x[i / 8][i % 8];
  }

  ptx::wait_for_previous_kernel();
  const Residual::Bits residual = product.residual.at(at);
  load_own(x, product.x, product.input_of(job), columns);
  float sum = 0, squares = 0;
#pragma unroll
  for (uint32_t i = 0; i < kEights; ++i) {
    float own_sum = 0, own_squares = 0;
#pragma unroll
    for (int j = 0; j < 8; ++j)
      own_sum += weights[i][j] * x[i][j], own_squares += x[i][j] * x[i][j];
    if (8 * (i * blockDim.x + threadIdx.x) < columns) sum += own_sum, squares += own_squares;
  }
  sum = sum_of_lanes(sum), squares = sum_of_lanes(squares);
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = {sum, squares};
  __syncthreads();
  if (threadIdx.x > 0) return;
#pragma unroll 4
  for (uint32_t warp = 1; warp < blockDim.x / 32; ++warp)
    sum += of_warps[warp].x, squares += of_warps[warp].y;
  if (product.norm.gain.data) sum *= product.norm.factor(squares, columns);
  product.out.store(at, product.residual.add(residual, terms(sum)));
}

}  // namespace

bool has_few_rows(const Product& product) {
  const Stack& up = product.up;
  const bool has_floats = up.type == F32::kId || up.type == F16::kId || up.type == BF16::kId;
  const bool is_plain = !(product.ids || product.gate.data || up.scale.columns > 1) &&
                        product.activation == Activation::kNone;
  return has_floats && is_plain && int64_t{up.count} * up.rows <= kMostRows &&
         up.columns % 8 == 0 && up.columns <= kOnePassColumns && product.jobs <= UINT16_MAX;
}

void multiply_few_rows(std::span<const Product> products, const Queue& queue) {
  Arguments a{.start = queue.start};
  std::ranges::fill(a.first_blocks, UINT32_MAX);
  uint32_t rows = 0;
  for (size_t i = 0; i < products.size(); ++i) {
    a.products[i] = products[i];
    a.first_blocks[i] = std::exchange(rows, rows + products[i].up.rows);
  }
  const int threads = 32 * ceil_div<int>(products[0].up.columns, 32 * 8 * kEights);
  const auto* kernel = reinterpret_cast<const void*>(multiply_rows);
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = dim3(rows, products[0].jobs), .threads = threads, .early = queue.early()},
         queue.stream, a);
}

}  // namespace jaxggml::cuda
