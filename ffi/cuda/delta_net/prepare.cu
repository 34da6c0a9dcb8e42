// Prepares all that a chunk needs but the state; see pass.h. A thread block takes one chunk of one
// key head, and then its value heads in turn.
#include "cuda/delta_net/long_sequences.cuh"
#include "cuda/floats.cuh"
#include "cuda/registers.cuh"
#include "cuda/shared.cuh"
#include "cuda/swizzled_tile.cuh"

namespace jaxggml::cuda {
namespace {

// The triangular matrices go in *squares* of this many tokens, and a warp takes a row of those.
constexpr uint32_t kSquare = 16, kSquares = kChunkTokens / kSquare;
constexpr uint32_t kThreads = 32 * kSquares;
// Nothing survives a stronger decay in any case. With this floor, the running sums of `g` stay
// small enough for their differences to keep the digits of weak decays.
constexpr float kStrongestDecay = -40;

using Tile = SwizzledTile<kChunkTokens>;
using Square = float[8];  // A lane's part, as `mma` leaves it.

// Solving needs more digits than bfloat16 has, so each factor is the sum of two: its rounding, and
// the rounding of what that misses.
struct SplitPair {
  uint32_t high, low;

  JAXGGML_FN SplitPair(float first, float second) : high(bfloat_pair(first, second)) {
    low = bfloat_pair(first - bfloat_to_float(high), second - bfloat_to_float(high >> 16));
  }
};

struct SplitMatrix {
  uint8_t high[2 * kChunkTokens * kChunkTokens], low[sizeof high];

  // At an even column.
  JAXGGML_FN void store(uint32_t row, uint32_t column, SplitPair pair) {
    const uint32_t at = Tile::offset_of(row, column / 8) + column % 8 * 2;
    *reinterpret_cast<uint32_t*>(high + at) = pair.high;
    *reinterpret_cast<uint32_t*>(low + at) = pair.low;
  }
};

// A square as the left operand.
class SplitSquare {
 public:
  JAXGGML_FN explicit SplitSquare(const Square& x) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const SplitPair pair(x[2 * i], x[2 * i + 1]);
      high[i] = pair.high, low[i] = pair.low;
    }
  }

  // sums += this · (a square of the matrix)ᵀ. The two low parts' product is too small to count.
  JAXGGML_FN void multiply(Square& sums, const SplitMatrix& matrix, int row, int column) const {
    const Tile highs{ptx::shared_address(matrix.high)}, lows{ptx::shared_address(matrix.low)};
    lows.multiply_transposed(sums, high, kSquare * row, kSquare * column);
    highs.multiply_transposed(sums, low, kSquare * row, kSquare * column);
    highs.multiply_transposed(sums, high, kSquare * row, kSquare * column);
  }

  uint32_t high[4], low[4];
};

// The corrections satisfy (1 + L) D = beta ∘ E, where L has, for each token and each earlier one,
// beta times their keys' product times the decay between them. The results get A D, where A has the
// same for a query and a key, without beta.
struct System {
  SplitMatrix a;
  // Below the diagonal, the squares of -L. On it, the inverses of those of 1 + L.
  SplitMatrix steps;
};

struct Gates {
  float decay_sums[kChunkTokens], betas[kChunkTokens];
};

struct Shared {
  union {
    KeyHeadChunk tiles;
    System system;
  };
  // -L's squares. Padding keeps rows on their own banks.
  float diagonal[kChunkTokens][kSquare + 4];
  Gates gates[kSquares];  // Each warp prepares those of one head.
};

class ChunkPreparer {
 public:
  JAXGGML_FN ChunkPreparer(const DeltaPass& pass, uint32_t chunk, uint32_t key_head,
                           TokenRange tokens)
      : pass_(pass), chunk_(chunk), key_head_(key_head), tokens_(tokens) {}

  JAXGGML_FN void run() {
    sum_decays(warp());
    stage(pass_.k, offsetof(KeyHeadChunk, keys));
    stage(pass_.q, offsetof(KeyHeadChunk, queries));
    __syncthreads();
    multiply_by_keys();
#pragma unroll 1
    for (uint32_t head = 0; head < pass_.group.count; ++head) {
      __syncthreads();
      if (head > 0 && head % kSquares == 0) {
        sum_decays(head + warp());
        __syncthreads();
      }
      const Gates& gates = shared().gates[head % kSquares];
      apply_decays(gates);
      invert_diagonal();
      __syncthreads();
      solve(gates, results(head));
    }
  }

 private:
  JAXGGML_FN static uint32_t warp() { return ptx::uniform(threadIdx.x / 32); }
  JAXGGML_FN static uint32_t lane() { return threadIdx.x % 32; }
  JAXGGML_FN static Shared& shared() { return shared_at<Shared>(shared_start()); }

  // Where a lane's pair `i` is in a square.
  JAXGGML_FN static uint32_t row_of(int i) { return i % 2 * 8 + lane() / 4; }
  JAXGGML_FN static uint32_t column_of(int i) { return i / 2 * 8 + lane() % 4 * 2; }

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
  JAXGGML_FN void sum_decays(uint32_t in_group) const {
    if (in_group >= pass_.group.count) return;
    Gates& gates = shared().gates[warp()];
    const uint32_t head = pass_.head_in_group(key_head_, in_group), first = 2 * lane();
    float g[2] = {}, betas[2] = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (first + i >= tokens_.count) continue;
      const int64_t at = pass_.gate_at(tokens_.first + first + i, head);
      g[i] = pass_.log_decay(pass_.g[at], pass_.g_gain_of(head));
      betas[i] = pass_.strength(pass_.beta[at]);
      if (g[i] < kStrongestDecay) g[i] = kStrongestDecay;
    }
    const float through = scan_warp(g[0] + g[1]), total = __shfl_sync(~0u, through, 31);
    const float sums[] = {through - g[1], through};
    ValueHeadChunk& out = results(in_group);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      gates.decay_sums[first + i] = sums[i], gates.betas[first + i] = betas[i];
      out.from_start[first + i] = fast_exp(sums[i]);
      out.to_end[first + i] = fast_exp(total - sums[i]);
    }
  }

  // Turns the products into the warp's rows of one head's L and A.
  JAXGGML_FN void apply_decays(const Gates& gates) const {
    const uint32_t own = warp();
#pragma unroll
    for (int i = 0; i < 4 * kSquares; ++i) {
      if (i / 4 > own) continue;
      const uint32_t row = kSquare * own + row_of(i), column = column_of(i);
      float a[2], l[2];
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float decay = fast_exp(gates.decay_sums[row] - gates.decay_sums[column + j]);
        a[j] = column + j <= row ? decay * query_products_[2 * i + j] : 0;
        l[j] = -gates.betas[row] * decay * key_products_[2 * i + j];
      }
      shared().system.a.store(row, column, {a[0], a[1]});
      if (i / 4 < own) {
        shared().system.steps.store(row, column, {l[0], l[1]});
      } else {
        *reinterpret_cast<float2*>(&shared().diagonal[row][column % kSquare]) = {l[0], l[1]};
      }
    }
  }

  // A lane finds one row of the warp's inverse, from its last column to its first, in float32.
  JAXGGML_FN static void invert_diagonal() {
    __syncwarp();
    const uint32_t first = kSquare * warp(), own = lane() % kSquare;
    float x[kSquare];
#pragma unroll
    for (int i = 0; i < kSquare; ++i) x[i] = i == own;
#pragma unroll
    for (int row = kSquare - 1; row > 0; --row) {
#pragma unroll
      for (int four = 0; four < row; four += 4) {
        const auto l =
            *reinterpret_cast<const Values<float, 4>*>(&shared().diagonal[first + row][four]);
#pragma unroll
        for (int i = four; i < four + 4; ++i) {
          if (i < row) x[i] += x[row] * l[i % 4];
        }
      }
    }
#pragma unroll
    for (int i = 0; i < kSquare; i += 2) {
      if (lane() / kSquare == i / 8)
        shared().system.steps.store(first + own, first + i, {x[i], x[i + 1]});
    }
  }

  // The solver is (1 + L)⁻¹ ∘ betaᵀ, and the mixer is A times that. A warp finds 16 rows of each
  // one's transpose, by forward substitution in squares.
  JAXGGML_FN static void solve(const Gates& gates, ValueHeadChunk& out) {
    const System& system = shared().system;
    const uint32_t own = warp();
    const auto store = [&](uint8_t* matrix, int square, int i, uint32_t pair) {
      const uint32_t at = Tile::offset_of(kSquare * own + row_of(i), 2 * square + i / 2);
      *reinterpret_cast<uint32_t*>(matrix + at + lane() % 4 * 4) = pair;
    };
    Square unsolved[kSquares] = {}, mixed[kSquares] = {};
#pragma unroll
    for (int square = 0; square < kSquares; ++square) {
      if (square < own) continue;  // These are zero, and are never read.
#pragma unroll
      for (int i = 0; i < 8 && square == own; ++i) {
        const uint32_t row = row_of(i / 2);
        unsolved[square][i] =
            row == column_of(i / 2) + i % 2 ? gates.betas[kSquare * own + row] : 0;
      }
      Square sums = {};
      SplitSquare(unsolved[square]).multiply(sums, system.steps, square, square);
      const SplitSquare solved(sums);
#pragma unroll
      for (int later = square; later < kSquares; ++later) {
        if (later > square) solved.multiply(unsolved[later], system.steps, later, square);
        solved.multiply(mixed[later], system.a, later, square);
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        store(out.transposed_solver, square, i, solved.high[i]);
        store(out.transposed_mixer, square, i,
              bfloat_pair(mixed[square][2 * i], mixed[square][2 * i + 1]));
      }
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
