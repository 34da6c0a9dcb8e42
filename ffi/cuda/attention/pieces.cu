// Cuts ragged sequences into pieces: short sequences for the streaming kernel, and the others for
// the tiled one. Each kernel then sees a batch in which no sequence has more than a tile of rows.
#include "cuda/attention/pass.h"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 256;

// A thread takes each sequence, and its warp helps with any pieces after the first.
JAXGGML_FN void fill(const Cutting& a, const PieceList& list, bool is_streamed) {
  __shared__ uint32_t of_warps[kThreads / 32];
  uint32_t total = 0;
#pragma unroll 1
  for (uint32_t base = 0; base < a.sequences; base += kThreads) {
    const uint32_t own = base + threadIdx.x;
    const TokenRange own_tokens = own < a.sequences ? a.layout.live(own) : TokenRange{};
    const bool belongs = (own_tokens.count <= a.most_streamed_tokens) == is_streamed;
    const uint32_t own_pieces = belongs ? ceil_div(own_tokens.count, list.tokens) : 0;
    const uint32_t own_first = scan(own_pieces, total, of_warps);
    const auto write = [&](uint32_t sequence, TokenRange tokens, uint32_t first, uint32_t index) {
      const uint32_t at = first + index, skipped = index * list.tokens;
      // Only starts that decrease can make more pieces than there is room for.
      if (at >= list.capacity) return;
      list.owners[at] = sequence;
      list.starts[at] = tokens.first + skipped;
      list.lengths[at] = min(tokens.count - skipped, list.tokens);
      list.q_offsets[at] = std::min<int64_t>(int64_t{a.q_offsets[sequence]} + skipped, INT32_MAX);
      list.kv_lengths[at] = a.kv_lengths[sequence];
    };
    if (own_pieces > 0) write(own, own_tokens, own_first, 0);
#pragma unroll 1
    for (uint32_t longer = __ballot_sync(~0u, own_pieces > 1); longer; longer &= longer - 1) {
      const auto its = [&](uint32_t field) { return __shfl_sync(~0u, field, __ffs(longer) - 1); };
      const uint32_t sequence = its(own), pieces = its(own_pieces), first = its(own_first);
      const TokenRange tokens{its(own_tokens.first), its(own_tokens.count)};
      for (uint32_t i = 1 + threadIdx.x % 32; i < pieces; i += 32)
        write(sequence, tokens, first, i);
    }
    total = min(total, list.capacity);
    __syncthreads();
  }
  if (threadIdx.x == 0) *list.count = total;
}

// Like any query that sees nothing, padding gives zeros. A warp takes each query.
JAXGGML_FN void finish_padding(const Attention& a, uint32_t first_token, uint32_t end_token) {
  constexpr uint32_t kWarps = kThreads / 32;
  const uint32_t lane = threadIdx.x % 32;
#pragma unroll 1
  for (uint32_t row = first_token * a.heads + blockIdx.x * kWarps + threadIdx.x / 32;
       row < end_token * a.heads; row += gridDim.x * kWarps) {
    Softmax{}.finish(a, {0, row / a.heads, row % a.heads, 0}, /*store_logsumexp=*/lane == 0);
    for (uint32_t i = lane; i < a.value_columns; i += 32)
      a.out.store(uint64_t{row} * a.value_columns + i, 0);
  }
}

__global__ void __launch_bounds__(kThreads) cut(const __grid_constant__ Cutting a) {
  ptx::wait_for_previous_kernel();
  if (blockIdx.x < 2) fill(a, blockIdx.x ? a.tiled : a.streamed, /*is_streamed=*/blockIdx.x == 0);
  finish_padding(a, 0, a.layout.start_of(0));
  finish_padding(a, a.layout.start_of(a.sequences), a.tokens);
}

}  // namespace

void cut_into_pieces(const Cutting& cutting, const Card& card, const Queue& queue) {
  const uint32_t blocks =
      std::clamp<uint32_t>(cutting.tokens * cutting.heads / kThreads, 2, 4 * card.multiprocessors);
  const auto* kernel = reinterpret_cast<const void*>(cut);
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = dim3(blocks), .threads = kThreads, .early = queue.early()}, queue.stream,
         cutting);
}

}  // namespace jaxggml::cuda
