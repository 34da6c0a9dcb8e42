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

// With more results, a thread block takes several rows and jobs, or they would all spend their time
// reading the same bytes from the L2 cache.
constexpr uint32_t kMostSingleResults = 512;
constexpr uint32_t kTileRows = 4, kTileJobs = 2;

// The products' rows follow each other in blockIdx.x, and y counts the jobs.
struct Arguments {
  uint32_t first_blocks[kMostJoinedProducts];
  Start start;
  Product products[kMostJoinedProducts];
};

__host__ JAXGGML_FN FloatType float_type_of(const Stack& stack) {
  return stack.type == F32::kId   ? FloatType::kF32
         : stack.type == F16::kId ? FloatType::kF16
                                  : FloatType::kBF16;
}

// Past the row's end, a thread repeats its first columns.
template <uint32_t kCount>
JAXGGML_FN void load_own(Eight (&own)[kCount][kEights], InputFloats from, auto row_of,
                         uint32_t columns) {
  from.specialize([&](InputFloats known) {
#pragma unroll
    for (uint32_t i = 0; i < kCount * kEights; ++i) {
      const uint32_t column = 8 * (i % kEights * blockDim.x + threadIdx.x);
      own[i / kEights][i % kEights] = load_floats<8>(
          known, uint64_t(row_of(i / kEights)) * columns + (column < columns ? column : 0));
    }
  });
}

// A thread's part of the dot product.
JAXGGML_FN float own_dot(const Eight (&a)[kEights], const Eight (&b)[kEights], uint32_t columns) {
  float sum = 0;
#pragma unroll
  for (uint32_t i = 0; i < kEights; ++i) {
    const float own = dot_of(a[i], b[i]);
    if (8 * (i * blockDim.x + threadIdx.x) < columns) sum += own;
  }
  return sum;
}

// Past the last row or job, a thread block repeats that. Its first threads finish a result each.
template <uint32_t kRows, uint32_t kJobs>
__global__ void __launch_bounds__(kMostThreads, kRows == 1 ? 2 : 1)
    multiply_rows(const __grid_constant__ Arguments a) {
  __shared__ float of_warps[kJobs][kRows + 1][kMostThreads / 32];  // The squares come last.
  ptx::let_next_kernel_start();
  const uint32_t index = part_of(a.first_blocks, blockIdx.x);
  const Product& product = a.products[index];
  if (a.start == Start::kEarly) ptx::wait_for_previous_kernel();
  const Stack& up = product.up;
  const uint32_t columns = up.columns,
                 matrix = product.set_size.divmod(kJobs * blockIdx.y).quotient;
  const auto row_of = [&](uint32_t i) {
    return min(kRows * (blockIdx.x - a.first_blocks[index]) + i, up.rows - 1);
  };
  const auto job_of = [&](uint32_t i) { return min(kJobs * blockIdx.y + i, product.jobs - 1); };
  const uint32_t own_row = threadIdx.x % kRows, own_job = threadIdx.x / kRows % kJobs;
  const uint64_t at = uint64_t{job_of(own_job)} * up.rows + row_of(own_row);

  Eight weights[kRows][kEights], x[kJobs][kEights];
  load_own(weights, {up.row(matrix, 0), float_type_of(up)}, row_of, columns);
  const RowTerms terms = up.terms(matrix, row_of(own_row));
  if (product.norm.gain.data) {
    Eight gains[1][kEights];
    load_own(gains, product.norm.gain, [](uint32_t) { return 0; }, columns);
#pragma unroll
    for (uint32_t i = 0; i < kRows * kEights * 8; ++i)
      weights[i / 8 / kEights][i / 8 % kEights].values[i % 8] *= gains[0][i / 8 % kEights][i % 8];
  }

  ptx::wait_for_previous_kernel();
  const Residual::Bits residual = product.residual.at(at);
  load_own(x, product.x, job_of, columns);
#pragma unroll
  for (uint32_t i = 0; i < kJobs * (kRows + 1); ++i) {
    const uint32_t job = i / (kRows + 1), row = i % (kRows + 1);
    const float sum =
        sum_of_lanes(own_dot(row < kRows ? weights[row % kRows] : x[job], x[job], columns));
    if (threadIdx.x % 32 == 0) of_warps[job][row][threadIdx.x / 32] = sum;
  }
  __syncthreads();
  if (threadIdx.x >= kRows * kJobs) return;
  float sum = 0, squares = 0;
#pragma unroll 4
  for (uint32_t warp = 0; warp < blockDim.x / 32; ++warp)
    sum += of_warps[own_job][own_row][warp], squares += of_warps[own_job][kRows][warp];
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
  const Product& first = products[0];
  uint64_t results = 0;
  for (const Product& product : products) results += uint64_t{product.jobs} * product.up.rows;
  const bool in_tiles = results > kMostSingleResults && first.up.count == 1;
  uint32_t blocks = 0;
  for (size_t i = 0; i < products.size(); ++i) {
    a.products[i] = products[i];
    a.first_blocks[i] = blocks,
    blocks += ceil_div<uint32_t>(products[i].up.rows, in_tiles ? kTileRows : 1);
  }
  const dim3 grid(blocks, ceil_div(first.jobs, in_tiles ? kTileJobs : 1));
  const int threads = 32 * ceil_div<int>(first.up.columns, 32 * 8 * kEights);
  const auto* kernel = reinterpret_cast<const void*>(in_tiles ? multiply_rows<kTileRows, kTileJobs>
                                                              : multiply_rows<1, 1>);
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = grid, .threads = threads, .early = queue.early()}, queue.stream, a);
}

}  // namespace jaxggml::cuda
