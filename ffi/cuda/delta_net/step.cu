// The delta net token by token, as in decoding. A warp holds a strip of a state's columns in
// registers, so the state is read once and written once, and no warp waits for another.
#include "cuda/delta_net/pass.h"
#include "cuda/floats.cuh"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {
namespace {

// The states of many sequences are prefetched this far ahead. Measured on an H200.
constexpr size_t kLookaheadBytes = 8 << 20;

// For few sequences, few, so that their heads still reach every multiprocessor.
constexpr uint32_t warps_for(bool many) { return many ? 4 : 2; }

using Four = Values<float, 4>;

// Lane 4g + t has four columns, and of every 32 rows, the four from 4g on. A head of the keys has
// at most kBands times 32 columns.
template <int kBands>
class StateStrip {
 public:
  JAXGGML_FN StateStrip(const DeltaPass& pass, uint32_t head, uint32_t strip)
      : pass_(pass), head_(head), column_(strip * kStripColumns + threadIdx.x % 4 * 4) {}

  // `probes` is the warp's own.
  JAXGGML_FN void run(uint32_t sequence, Four (&probes)[2][8 * kBands]) {
    const TokenRange tokens = pass_.layout.live(sequence);
    const bool is_ours = tokens.count > 0 && tokens.count < pass_.chunked_from;
    float* stored = is_ours && has_columns() ? pass_.state_of(sequence, head_) : nullptr;
    for_each_row(stored, [](Four& own, Four& kept) { own = kept; });
    uint32_t gains[2][kBands];
    load_columns(gains[0], pass_.k.norm.gain, 0);
    load_columns(gains[1], pass_.q.norm.gain, 0);
    g_gain_ = pass_.g_gain_of(head_);

    ptx::wait_for_previous_kernel();
    if (is_ours) {
      Token next = load(tokens.first);
#pragma unroll 1
      for (uint32_t token = tokens.first; token < tokens.end(); ++token) {
        const Token now = next;
        if (token + 1 < tokens.end()) next = load(token + 1);
        const Four results = advance(now, gains, probes);
        if (threadIdx.x % 32 < 4) store(token, results);
      }
    }
    for_each_row(stored, [](Four& own, Four& kept) { kept = own; });
    pass_.layout.for_padding_of(sequence, [&](TokenRange padding) {
      for (uint32_t i = threadIdx.x % 32 / 4; i < padding.count; i += 8)
        store(padding.first + i, {});
    });
  }

 private:
  // As it was loaded, so that nothing waits for it until it is widened.
  struct Token {
    uint32_t probes[2][kBands];  // Of the key, then the query: this lane's column in each band.
    uint32_t values[4], g, beta;
  };

  JAXGGML_FN bool has_columns() const { return column_ < pass_.v.columns; }

  JAXGGML_FN void for_each_row(float* stored, auto visit) {
#pragma unroll
    for (int i = 0; i < 4 * kBands; ++i) {
      const uint32_t row = i / 4 * 32 + threadIdx.x % 32 / 4 * 4 + i % 4;
      if (stored && row < pass_.k.columns) {
        visit(state_[i], *reinterpret_cast<Four*>(stored + row * pass_.v.columns + column_));
      }
    }
  }

  JAXGGML_FN void load_columns(uint32_t (&bits)[kBands], InputFloats from, int64_t at) const {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const uint32_t column = 32 * band + threadIdx.x % 32;
      bits[band] = from.data && column < pass_.k.columns ? from.bits(at + column) : 0;
    }
  }

  JAXGGML_FN Token load(uint32_t token) const {
    Token loaded;
    const uint32_t key_head = pass_.key_head_of(head_);
    load_columns(loaded.probes[0], pass_.k.x, pass_.k.at(token, key_head));
    load_columns(loaded.probes[1], pass_.q.x, pass_.q.at(token, key_head));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      loaded.values[i] = has_columns() ? pass_.v.x.bits(pass_.v.at(token, head_) + column_ + i) : 0;
    }
    loaded.g = pass_.g.bits(pass_.gate_at(token, head_));
    loaded.beta = pass_.beta.bits(pass_.gate_at(token, head_));
    return loaded;
  }

  JAXGGML_FN void store(uint32_t token, const Four& results) const {
    if (has_columns()) store_floats(pass_.out, pass_.out_at(token, head_) + column_, results);
  }

  // The query reads the old state and adds its share of the correction, so that it need not wait
  // for the new one. The norms' factors come last for the same reason.
  JAXGGML_FN Four advance(const Token& token, const uint32_t (&gains)[2][kBands],
                          Four (&probes)[2][8 * kBands]) {
    float columns[2][kBands], factors[2], overlap = 0;
    __syncwarp();
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      const TokenHeads& heads = p ? pass_.q : pass_.k;
      float squares = 0;
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        const float x = heads.x.widen(token.probes[p][band]);
        squares += x * x;
        columns[p][band] = heads.norm.gain.data ? x * heads.norm.gain.widen(gains[p][band]) : x;
        reinterpret_cast<float*>(probes[p])[32 * band + threadIdx.x % 32] = columns[p][band];
      }
      squares = sum_of_lanes(squares);
      factors[p] = heads.norm.gain.data ? heads.norm.factor(squares, heads.columns) : 1;
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) overlap += columns[0][band] * columns[1][band];
    overlap = sum_of_lanes(overlap);
    __syncwarp();

    const auto probe = [&](int p, int row) {
      return probes[p][row / 4 * 8 + threadIdx.x % 32 / 4][row % 4];
    };
    const float decay = expf(pass_.log_decay(pass_.g.widen(token.g), g_gain_));
    const float beta = pass_.strength(pass_.beta.widen(token.beta));
    Four results;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      float readings[2] = {};
#pragma unroll
      for (int i = 0; i < 8 * kBands; ++i)
        readings[i % 2] += probe(i % 2, i / 2) * state_[i / 2][c];
#pragma unroll
      for (float& reading : readings) reading = decay * sum_of_lanes<4>(reading);
      const float correction =
          factors[0] * beta * (pass_.v.x.widen(token.values[c]) - factors[0] * readings[0]);
      results.values[c] = pass_.scale * factors[1] * (readings[1] + overlap * correction);
#pragma unroll
      for (int row = 0; row < 4 * kBands; ++row) {
        state_[row].values[c] = decay * state_[row][c] + probe(0, row) * correction;
      }
    }
    return results;
  }

  const DeltaPass& pass_;
  const uint32_t head_, column_;
  Four state_[4 * kBands] = {};
  float g_gain_;
};

struct Arguments : DeltaPass {
  FastDivisor head_blocks, sequence_heads;
  uint32_t lookahead;  // In sequences.
};

// A warp's rows of a state are short and far apart, and it computes nothing while they come. So
// each thread block brings as many bytes of a later sequence's state to the L2 cache, in one range.
JAXGGML_FN void prefetch_state(const Arguments& a, uint32_t sequence, uint32_t head,
                               uint32_t block) {
  if (sequence >= a.layout.sequences) return;
  const uint32_t tokens = a.layout.live(sequence).count;
  const float* state = tokens > 0 && tokens < a.chunked_from ? a.state_of(sequence, head) : nullptr;
  const uint32_t floats = a.head_blocks.divmod(a.k.columns).quotient * a.v.columns;
  if (state && floats) ptx::bulk_prefetch(state + block * floats, floats * sizeof(float));
}

template <int kBands, bool kMany>
__global__ void __launch_bounds__(32 * warps_for(kMany))
    step_strips(const __grid_constant__ Arguments a) {
  __shared__ Four probes[warps_for(kMany)][2][8 * kBands];
  ptx::let_next_kernel_start();
  if (a.start == Start::kEarly) ptx::wait_for_previous_kernel();
  const auto [line, block] = a.head_blocks.divmod(blockIdx.x);
  const auto [sequence, head] = a.sequence_heads.divmod(line);
  const uint32_t warp = threadIdx.x / 32;
  if (kMany && threadIdx.x == 0) prefetch_state(a, sequence + a.lookahead, head, block);
  StateStrip<kBands>(a, head, block * warps_for(kMany) + warp).run(sequence, probes[warp]);
}

template <bool kMany>
const void* kernel_for(uint32_t key_columns) {
  return reinterpret_cast<const void*>(key_columns <= 64    ? step_strips<2, kMany>
                                       : key_columns <= 128 ? step_strips<4, kMany>
                                                            : step_strips<8, kMany>);
}

}  // namespace

void step_tokens(const DeltaPass& pass, const Queue& queue) {
  const size_t state_bytes = sizeof(float) * pass.heads * pass.k.columns * pass.v.columns;
  const uint32_t lookahead = ceil_div(kLookaheadBytes, std::max<size_t>(state_bytes, 1));
  const bool many = pass.layout.sequences > 2 * lookahead;
  const void* kernel = (many ? kernel_for<true> : kernel_for<false>)(pass.k.columns);
  const uint32_t head_blocks = ceil_div(pass.v.columns, warps_for(many) * kStripColumns);
  const dim3 grid(pass.layout.sequences * pass.heads * head_blocks);
  // Loads in flight take room in the L1 cache, which is what shared memory leaves.
  prefer_shared_memory(kernel, many ? 50 : 100);
  launch(kernel, {.grid = grid, .threads = int(32 * warps_for(many)), .early = queue.early()},
         queue.stream, Arguments{pass, head_blocks, pass.heads, lookahead});
}

}  // namespace jaxggml::cuda
