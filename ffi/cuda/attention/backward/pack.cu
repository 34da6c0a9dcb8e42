// Packs both sides of attention's backward pass, and finds each query's delta.
#include "cuda/attention/backward/pass.h"
#include "cuda/launch.h"
#include "cuda/mma_ptx.cuh"
#include "cuda/row_chunks.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 256;

// A weight of zero does not hide a NaN. One that is not hidden shows in the logsumexp or in delta.
JAXGGML_FN Eight finite(Eight x) {
#pragma unroll
  for (float& value : x.values) value = fabsf(value) < INFINITY ? value : 0;
  return x;
}

// Neighbouring lanes take a head, eight columns each. The heads are in the operands' order.
struct Chunk {
  uint32_t sequence, row, head, column;

  JAXGGML_FN Chunk(const PackedSide& side, uint32_t block) {
    const uint32_t lanes = 8 * side.panels;
    const auto [of_token, own_head] =
        side.heads.divmod(block * (kThreads / lanes) + threadIdx.x / lanes);
    const auto [own_sequence, own_row] = side.rows.divmod(of_token);
    sequence = own_sequence, row = own_row, head = own_head, column = threadIdx.x % lanes * 8;
  }

  JAXGGML_FN void store(const PackedSide& side, int matrix, const Eight& x) const {
    uint8_t* to = side.at(matrix, side.first_row(sequence, head), column / kPanelColumns, row);
    reinterpret_cast<uint4*>(to)[swizzle(column / 8 % 8, row)] = as_bfloats(x);
  }
};

JAXGGML_FN void pack_queries(const BackwardPass& pass, const Chunk& at) {
  const Attention& a = pass.attention;
  const uint32_t token = at.sequence * a.tokens + at.row;
  Eight q{}, d_out{};
  float base = 0, delta = 0;
  if (at.row < a.tokens && a.layout.place_of(token).is_live) {
    const uint64_t row = uint64_t{token} * a.heads + at.head;
    base = a.logsumexp[row] * kLog2E;
    if (pass.d_logsumexp && at.column == 0) delta = -pass.d_logsumexp[row];
    q = finite(load_chunk<8>(a.q, row, at.column, a.key_columns));
    d_out = load_chunk<8>(pass.d_out, row, at.column, a.value_columns);
    const Eight out = load_chunk<8>({a.out.data, a.out.type}, row, at.column, a.value_columns);
    // With d_out as the tensor cores will see it, a query's dS adds up to zero.
#pragma unroll
    for (int i = 0; i < 8; ++i) delta += out[i] * float(__nv_bfloat16(d_out[i]));
    if (base == -INFINITY) d_out = {}, base = delta = 0;
  }
  delta = sum_of_neighbours(delta, 8 * pass.queries.panels);
  at.store(pass.queries, 0, q);
  at.store(pass.queries, 1, d_out);
  if (at.column > 0) return;
  const uint64_t packed = pass.queries.first_row(at.sequence, at.head) + at.row;
  pass.bases[packed] = base, pass.deltas[packed] = delta;
}

JAXGGML_FN void pack_keys(const BackwardPass& pass, const Chunk& at) {
  const Attention& a = pass.attention;
  Eight k{}, v{};
  if (at.row < a.capacity) {
    const uint64_t row = (uint64_t{at.sequence} * a.capacity + at.row) * a.kv_heads + at.head;
    k = finite(load_chunk<8>(pass.k, row, at.column, a.key_columns));
    v = finite(load_chunk<8>(pass.v, row, at.column, a.value_columns));
  }
  at.store(pass.keys, 0, k);
  at.store(pass.keys, 1, v);
}

constexpr uint32_t blocks_of(const PackedSide& side) {
  return side.all_rows() * 8 * side.panels / kThreads;
}

__global__ void __launch_bounds__(kThreads) pack(const __grid_constant__ BackwardPass pass) {
  ptx::wait_for_previous_kernel();
  const uint32_t query_blocks = blocks_of(pass.queries);
  if (blockIdx.x < query_blocks) {
    pack_queries(pass, {pass.queries, blockIdx.x});
  } else {
    pack_keys(pass, {pass.keys, blockIdx.x - query_blocks});
  }
}

}  // namespace

void pack_sides(const BackwardPass& pass, bool early, cudaStream_t stream) {
  const dim3 grid(blocks_of(pass.queries) + blocks_of(pass.keys));
  launch(reinterpret_cast<const void*>(pack), {grid, kThreads, 0, early}, stream, pass);
}

}  // namespace jaxggml::cuda
