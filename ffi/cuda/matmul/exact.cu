// Many tokens times a few rows of float32, such as a router's, with float32's precision.
//
// Each factor is the sum of two TF32 values, which makes three products on the tensor cores, and a
// fourth that is too small to count. A warp multiplies a tile of tokens and rows over a part of the
// columns, straight from global memory, and the thread block adds the parts.
#include "cuda/matmul/exact.h"

#include "cuda/floats.cuh"
#include "cuda/ptx.cuh"
#include "cuda/registers.cuh"
#include "cuda/scan.cuh"
#include "cuda/shared.cuh"
#include "formats/types/f32.h"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kWarps = 16;
constexpr uint32_t kStepColumns = 16;  // Four for each lane, and two of those for each instruction.

using Four = Values<float, 4>;

struct Arguments : Product {
  uint32_t tokens;     // Of each matrix.
  uint32_t row_tiles;  // Of a thread block: 1, 2 or 4. The other warps split the columns.
};

template <int kTokenCount, int kRowCount>
struct Tile {
  static constexpr int kTokens = kTokenCount, kRows = kRowCount;

  float sums[kWarps][kTokens][kRows | 8];  // The padding keeps tokens on different banks.
  float squares[kWarps][kTokens];
};

// With few tokens, the time is that of one thread block's loads.
using LargeTile = Tile<32, 32>;
using SmallTile = Tile<16, 8>;

struct Split {
  Split() = default;
  // The tensor cores ignore the low bits of what is left.
  JAXGGML_FN Split(float x)
      : high(bits_as<uint32_t>(x) & 0xFFFF'E000),
        low(bits_as<uint32_t>(x - bits_as<float>(high))) {}

  uint32_t high, low;
};

// d += a · b, for 16 tokens, 8 rows and 8 columns.
JAXGGML_FN void add_product(float* d, const Split (&a)[4], const Split* b) {
  const auto mma = [&](auto left, auto right) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[0].*left), "r"(a[1].*left), "r"(a[2].*left), "r"(a[3].*left), "r"(b[0].*right),
          "r"(b[1].*right));
  };
  mma(&Split::low, &Split::high), mma(&Split::high, &Split::low), mma(&Split::high, &Split::high);
}

// Lane 4g + t reads every eighth token and row from g on.
template <class T, class Parts>
JAXGGML_FN void sum_part(const Arguments& a, uint32_t first_token, uint32_t first_row,
                         Parts& parts) {
  constexpr int kTokens = Parts::kTokens / 8, kRows = Parts::kRows / 8;  // Of a lane.
  const uint32_t warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const uint32_t steps = a.up.columns / kStepColumns, each = ceil_div(steps, kWarps / a.row_tiles);
  const uint32_t first = warp / a.row_tiles * each, end = min(first + each, steps);
  const Values<T, 4>* x[kTokens];
  const Four* w[kRows];
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    const uint64_t job = blockIdx.z * a.tokens + min(first_token + g + 8 * i, a.tokens - 1);
    x[i] = static_cast<const Values<T, 4>*>(a.x.data) + job * 4 * steps + t;
  }
#pragma unroll
  for (int i = 0; i < kRows; ++i) {
    const uint32_t row = first_row + warp % a.row_tiles * Parts::kRows + g + 8 * i;
    w[i] = reinterpret_cast<const Four*>(a.up.row(blockIdx.z, min(row, a.up.rows - 1))) + t;
    // Unlike the activations, the weights are in no cache.
    for (uint32_t step = first + 2 * t; step < end && blockIdx.x == 0; step += 8)
      ptx::prefetch_line(w[i] + 4 * step);
  }
  ptx::wait_for_previous_kernel();

  float sums[kTokens / 2][kRows][4] = {}, squares[kTokens] = {};
  a.norm.gain.specialize([&](InputFloats gain) JAXGGML_INLINE {
#pragma unroll(4 / kRows)
    for (uint32_t step = first; step < end; ++step) {
      Values<T, 4> tokens[kTokens];
      Four rows[kRows];
#pragma unroll
      for (int i = 0; i < kTokens; ++i) tokens[i] = x[i][4 * step];
#pragma unroll
      for (int i = 0; i < kRows; ++i) rows[i] = w[i][4 * step];
      const Four gains = gain.data ? load_floats<4>(gain, 16 * step + 4 * t) : Four{1, 1, 1, 1};
      Split left[kTokens][4];
#pragma unroll
      for (int i = 0; i < 4 * kTokens; ++i) {
        const float own = tokens[i / 4][i % 4];
        squares[i / 4] = fmaf(own, own, squares[i / 4]), left[i / 4][i % 4] = own * gains[i % 4];
      }
#pragma unroll
      for (int i = 0; i < kRows * kTokens / 2; ++i) {
        const int set = i % (kTokens / 2), row = i / (kTokens / 2);
        const Split *upper = left[2 * set], *lower = left[2 * set + 1];
        const Split right[] = {rows[row][0], rows[row][1], rows[row][2], rows[row][3]};
        float fresh[4] = {};  // The tensor cores truncate their sums, which would add up.
#pragma unroll
        for (int j = 0; j < 4; j += 2)
          add_product(fresh, {upper[j], lower[j], upper[j + 1], lower[j + 1]}, right + j);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[set][row][j] += fresh[j];
      }
    }
  });
#pragma unroll
  for (int i = 0; i < kTokens; ++i) {
    parts.squares[warp][g + 8 * i] = sum_of_lanes<1, 4>(squares[i]);
#pragma unroll
    for (int j = 0; j < 2 * kRows; ++j)
      parts.sums[warp][g + 8 * i][j / 2 * 8 + 2 * t + j % 2] =
          sums[i / 2][j / 2][i % 2 * 2 + j % 2];
  }
}

template <class T, class Parts>
__global__ void __launch_bounds__(32 * kWarps) multiply_split(const __grid_constant__ Arguments a) {
  constexpr uint32_t kTokens = Parts::kTokens, kRows = Parts::kRows;
  ptx::let_next_kernel_start();
  Parts& parts = shared_at<Parts>(shared_start());
  const uint32_t first_token = blockIdx.x * kTokens, first_row = blockIdx.y * a.row_tiles * kRows;
  sum_part<T>(a, first_token, first_row, parts);
  __syncthreads();
  for (uint32_t i = threadIdx.x; i < a.row_tiles * kTokens * kRows; i += blockDim.x) {
    const uint32_t tile = i / kRows / kTokens, token = i / kRows % kTokens,
                   row = first_row + tile * kRows + i % kRows;
    if (first_token + token >= a.tokens || row >= uint32_t(a.up.rows)) continue;
    float sum = 0, squares = 0;
#pragma unroll 4
    for (uint32_t warp = tile; warp < kWarps; warp += a.row_tiles)
      sum += parts.sums[warp][token][i % kRows], squares += parts.squares[warp][token];
    if (a.norm.gain.data) sum *= a.norm.factor(squares, a.up.columns);
    const uint64_t at = uint64_t{blockIdx.z * a.tokens + first_token + token} * a.up.rows + row;
    a.out.store(at, a.residual.add(a.residual.at(at), a.up.terms(blockIdx.z, row)(sum)));
  }
}

template <class Parts>
dim3 grid_of(const Arguments& a) {
  return dim3(ceil_div<uint32_t>(a.tokens, Parts::kTokens),
              ceil_div<uint32_t>(a.up.rows, a.row_tiles * Parts::kRows), a.up.count);
}

template <class Parts>
void start(const Arguments& a, const Queue& queue) {
  const void* kernel;
  visit_float_type(a.x.type, [&]<class T>(T) {
    kernel = reinterpret_cast<const void*>(multiply_split<T, Parts>);
  });
  allow_shared_bytes(kernel, sizeof(Parts));
  launch(kernel, {grid_of<Parts>(a), 32 * kWarps, sizeof(Parts), queue.early()}, queue.stream, a);
}

}  // namespace

void multiply_exactly(const Product& product, const Card& card, const Queue& queue) {
  const Stack& up = product.up;
  if (up.type != F32::kId || up.columns % kStepColumns || product.gate.data || product.ids)
    throw std::invalid_argument("this product is not for the tensor cores");
  Arguments a{product, product.jobs / up.count, 4};
  const auto fills_one_in = [&](uint32_t parts) {
    const dim3 grid = grid_of<LargeTile>(a);
    return uint64_t{parts} * grid.x * grid.y * grid.z <= uint32_t(card.multiprocessors);
  };
  // Narrower thread blocks read the tokens more often, so they are only for filling the card.
  while (a.row_tiles > 1 &&
         (uint32_t(up.rows) <= a.row_tiles / 2 * LargeTile::kRows || fills_one_in(2)))
    a.row_tiles /= 2;
  const bool is_small = up.rows <= SmallTile::kRows || fills_one_in(4);
  is_small ? start<SmallTile>(a, queue) : start<LargeTile>(a, queue);
}

}  // namespace jaxggml::cuda
