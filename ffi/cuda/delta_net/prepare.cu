// Prepares all that a chunk needs but the state; see pass.h. A thread block takes one chunk of one
// key head, and then its value heads, two at a time.
#include "cuda/delta_net/long_sequences.cuh"
#include "cuda/floats.cuh"
#include "cuda/registers.cuh"
#include "cuda/shared.cuh"
#include "cuda/swizzled_tile.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 2 * kChunkTokens;
// Nothing survives a stronger decay in any case. With this floor, the running sums of `g` stay
// small enough for their differences to keep the digits of weak decays.
constexpr float kStrongestDecay = -40;

// The corrections satisfy (1 + L) D = beta ∘ E, where L has, for each token and each earlier one,
// beta times their keys' product times the decay between them. The results get A D, where A has the
// same for a query and a key, without beta.
struct System {
  // A, and above its diagonal Lᵀ. The rows are padded, against bank conflicts.
  float triangles[kChunkTokens][kChunkTokens + 4];
  float decay_sums[kChunkTokens], betas[kChunkTokens];
};

union Shared {
  KeyHeadChunk tiles;
  System systems[2];
};

using Tile = SwizzledTile<kChunkTokens>;

class ChunkPreparer {
 public:
  JAXGGML_FN ChunkPreparer(const DeltaPass& pass, uint32_t chunk, uint32_t key_head,
                           TokenRange tokens)
      : pass_(pass), chunk_(chunk), key_head_(key_head), tokens_(tokens) {}

  JAXGGML_FN void run() {
    stage(pass_.k, offsetof(KeyHeadChunk, keys));
    stage(pass_.q, offsetof(KeyHeadChunk, queries));
    __syncthreads();
    multiply_by_keys();
#pragma unroll 1
    for (uint32_t first = 0; first < pass_.group.count; first += 2) {
      const uint32_t count = min(pass_.group.count - first, 2u), own = threadIdx.x / kChunkTokens;
      __syncthreads();
      if (warp() < count) sum_decays(system(warp()), first + warp());
      __syncthreads();
#pragma unroll 1
      for (uint32_t i = 0; i < count; ++i) apply_decays(system(i));
      __syncthreads();
      if (own < count) solve(system(own), results(first + own));
    }
  }

 private:
  JAXGGML_FN static uint32_t warp() { return threadIdx.x / 32; }
  JAXGGML_FN static uint32_t lane() { return threadIdx.x % 32; }
  JAXGGML_FN static System& system(uint32_t i) {
    return shared_at<Shared>(shared_start()).systems[i];
  }

  JAXGGML_FN ValueHeadChunk& results(uint32_t in_group) const {
    return pass_
        .value_chunks[uint64_t{chunk_} * pass_.heads + pass_.head_in_group(key_head_, in_group)];
  }

  // Brings the keys or the queries, normalized and rounded, to shared memory and the workspace.
  // Sixteen lanes hold a token, and a warp takes the tokens that it will multiply.
  JAXGGML_FN void stage(const TokenHeads& heads, uint32_t offset) const {
    constexpr int kTurns = 8;
    const uint32_t chunk = lane() % 16, first_row = 16 * warp() + lane() / 16;
    const bool has_columns = 8 * chunk < heads.columns, normalizes = heads.norm.gain.data;
    Values<float, 8> rows[kTurns] = {}, gains{};
    heads.x.specialize([&](InputFloats x) JAXGGML_INLINE {
#pragma unroll
      for (int turn = 0; turn < kTurns; ++turn) {
        const uint32_t row = first_row + 2 * turn;
        const int64_t at = heads.at(tokens_.first + min(row, tokens_.count - 1), key_head_);
        const auto loaded = load_floats<8>(x, at + (has_columns ? 8 * chunk : 0));
        if (has_columns && row < tokens_.count) rows[turn] = loaded;
      }
    });
    if (normalizes && has_columns) gains = load_floats<8>(heads.norm.gain, 8 * chunk);
    auto* workspace = reinterpret_cast<uint8_t*>(
        pass_.key_chunks + (uint64_t{chunk_} * pass_.key_heads.count + key_head_));
#pragma unroll
    for (int turn = 0; turn < kTurns; ++turn) {
      auto& x = rows[turn];
      const uint32_t row = first_row + 2 * turn;
      if (normalizes) {
        float squares = 0;
#pragma unroll
        for (const float value : x.values) squares += value * value;
        squares = sum_of_lanes<1, 16>(squares);
        const float factor = row < tokens_.count ? heads.norm.factor(squares, heads.columns) : 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) x.values[i] *= factor * gains[i];
      }
      const uint4 words{x.bfloat_word(0), x.bfloat_word(1), x.bfloat_word(2), x.bfloat_word(3)};
      const uint32_t at = offset + Tile::offset_of(row, chunk);
      shared_at<uint4>(shared_start() + at) = words;
      *reinterpret_cast<uint4*>(workspace + at) = words;
    }
  }

  // For the warp's 16 tokens, each with those up to its last.
  JAXGGML_FN void multiply_by_keys() {
    const Tile keys{shared_start()},
        queries{shared_start() + uint32_t{offsetof(KeyHeadChunk, queries)}};
#pragma unroll
    for (int column = 0; column < kChunkKeyColumns; column += 16) {
      uint32_t k[4], q[4];
      keys.load(k, 16 * warp(), column);
      queries.load(q, 16 * warp(), column);
#pragma unroll
      for (int other = 0; other < kChunkTokens; other += 16) {
        if (other > 16 * warp()) continue;
        keys.multiply_transposed(key_products_ + other / 2, k, other, column);
        keys.multiply_transposed(query_products_ + other / 2, q, other, column);
      }
    }
  }

  // One warp does it, with two tokens in each lane.
  JAXGGML_FN void sum_decays(System& system, uint32_t in_group) const {
    const uint32_t head = pass_.head_in_group(key_head_, in_group), first = 2 * lane();
    float g[2] = {}, betas[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (first + i >= tokens_.count) continue;
      const int64_t at = pass_.gate_at(tokens_.first + first + i, head);
      g[i] = pass_.g[at], betas[i] = pass_.beta[at];
      if (g[i] < kStrongestDecay) g[i] = kStrongestDecay;
    }
    const float through = scan_warp(g[0] + g[1]), total = __shfl_sync(~0u, through, 31);
    const float sums[] = {through - g[1], through};
    ValueHeadChunk& out = results(in_group);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      system.decay_sums[first + i] = sums[i], system.betas[first + i] = betas[i];
      out.from_start[first + i] = fast_exp(sums[i]);
      out.to_end[first + i] = fast_exp(total - sums[i]);
    }
  }

  // Turns the products into one head's L and A.
  JAXGGML_FN void apply_decays(System& system) const {
#pragma unroll
    for (int i = 0; i < kChunkTokens / 2; ++i) {
      const uint32_t row = 16 * warp() + i / 2 % 2 * 8 + lane() / 4;
      const uint32_t column = i / 4 * 8 + lane() % 4 * 2 + i % 2;
      const float decay = fast_exp(system.decay_sums[row] - system.decay_sums[column]);
      if (column <= row) system.triangles[row][column] = decay * query_products_[i];
      if (column < row)
        system.triangles[column][row] = system.betas[row] * decay * key_products_[i];
    }
  }

  // The solver is (1 + L)⁻¹ ∘ betaᵀ, and the mixer is A times that. A thread finds one column of
  // each by forward substitution, in float32.
  JAXGGML_FN static void solve(const System& system, ValueHeadChunk& out) {
    const uint32_t column = threadIdx.x % kChunkTokens;
    const auto store_eight = [&](uint8_t* matrix, int first, const float* x) {
      const auto word = [&](int i) { return bfloat_pair(x[i], x[i + 1]); };
      *reinterpret_cast<uint4*>(matrix + Tile::offset_of(column, first / 8)) = {word(0), word(2),
                                                                                word(4), word(6)};
    };
    float x[kChunkTokens];
#pragma unroll
    for (int i = 0; i < kChunkTokens; ++i) x[i] = i == column ? system.betas[column] : 0;
#pragma unroll
    for (int first = 0; first < kChunkTokens; first += 8) {
      float mixed[8] = {};
#pragma unroll
      for (int row = first; row < first + 8; ++row) {
        const auto* fours = reinterpret_cast<const Values<float, 4>*>(system.triangles[row]);
#pragma unroll
        for (int four = 0; four < kChunkTokens / 4; ++four) {
          const Values<float, 4> entries = fours[four];
#pragma unroll
          for (int i = 4 * four; i < 4 * four + 4; ++i) {
            if (i <= row) mixed[row % 8] += entries[i % 4] * x[i];
            if (i > row) x[i] -= entries[i % 4] * x[row];
          }
        }
      }
      store_eight(out.transposed_solver, first, x + first);
      store_eight(out.transposed_mixer, first, mixed);
    }
  }

  const DeltaPass& pass_;
  const uint32_t chunk_, key_head_;
  const TokenRange tokens_;
  float key_products_[kChunkTokens / 2] = {}, query_products_[kChunkTokens / 2] = {};
};

__global__ void __launch_bounds__(kThreads, 3) prepare(const __grid_constant__ DeltaPass pass) {
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  const auto [chunk, key_head] = pass.key_heads.divmod(blockIdx.x);
  TokenRange tokens{};
  for_long_sequences(
      pass, pass.row_chunks.divmod(chunk).quotient,
      [chunk = chunk](const LongSequence& own) { return chunk - own.first_chunk < own.chunks; },
      [&, chunk = chunk](const LongSequence& own) { tokens = own.tokens_of(chunk); });
  if (tokens.count > 0) ChunkPreparer(pass, chunk, key_head, tokens).run();
}

}  // namespace

void prepare_chunks(const DeltaPass& pass, const Queue& queue) {
  const auto* kernel = reinterpret_cast<const void*>(prepare);
  prefer_max_shared_memory(kernel);
  launch(kernel,
         {dim3(pass.chunks * pass.key_heads.count), kThreads, sizeof(Shared), queue.early()},
         queue.stream, pass);
}

}  // namespace jaxggml::cuda
