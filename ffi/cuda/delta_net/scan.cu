// Carries the states through the prepared chunks; see pass.h. One warp streams the chunks of a head
// into a ring buffer. Each of the others holds a strip of the state's columns.
//
// All products are transposed. The strip is then the left operand, and each result leaves `mma`
// laid out as the next product's left operand, so nothing that depends on the state leaves its
// registers.
#include "cuda/delta_net/long_sequences.cuh"
#include "cuda/floats.cuh"
#include "cuda/registers.cuh"
#include "cuda/ring.cuh"
#include "cuda/shared.cuh"
#include "cuda/swizzled_tile.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kStripWarps = 4;  // One for each tensor core of a multiprocessor.
constexpr uint32_t kThreads = 32 * (kStripWarps + 1);
constexpr uint32_t kSlotBytes = sizeof(KeyHeadChunk) + sizeof(ValueHeadChunk);

using Tile = SwizzledTile<kChunkTokens>;

// Lane 4g + t has the strip's columns 2g and 2g + 1, which `mma` sees as its rows g and g + 8. Of
// every eight tokens or rows of the state, it has 2t and 2t + 1. The values have the type T.
template <class T>
class StateStrip {
 public:
  JAXGGML_FN StateStrip(const DeltaPass& pass, uint32_t head, uint32_t strip)
      : pass_(pass), head_(head), column_(strip * kStripColumns + threadIdx.x % 32 / 4 * 2) {}

  JAXGGML_FN void run(const LongSequence& own, Ring& ring) {
    float* stored = has_columns() ? pass_.state_of(own.sequence, head_) : nullptr;
    for_each_row(
        stored, [](float& first, float& second, float2& kept) { first = kept.x, second = kept.y; });
    const uint32_t end = own.first_chunk + own.chunks;
    load_values(own.tokens_of(own.first_chunk));
#pragma unroll 1
    for (uint32_t chunk = own.first_chunk; chunk < end; ++chunk) {
      ring.wait_until_full();
      advance(shared_start() + ring.offset(), own.tokens_of(chunk),
              own.tokens_of(min(chunk + 1, end - 1)));
      ptx::arrive(ring.free());
      ring.advance();
    }
    for_each_row(stored, [](float first, float second, float2& kept) { kept = {first, second}; });
  }

 private:
  static constexpr int kOwnTokens = kChunkTokens / 4;
  using ByToken = float[2 * kOwnTokens];

  JAXGGML_FN bool has_columns() const { return column_ < pass_.v.columns; }

  // For this lane's token or row `own`: its number, and where the sums have its first column.
  JAXGGML_FN static uint32_t number_of(int own) {
    return own / 2 * 8 + threadIdx.x % 4 * 2 + own % 2;
  }
  JAXGGML_FN static constexpr int sum_of(int own, int column = 0) {
    return own / 2 * 4 + own % 2 + 2 * column;
  }

  JAXGGML_FN void for_each_row(float* stored, auto visit) {
#pragma unroll
    for (int i = 0; i < kChunkKeyColumns / 4; ++i) {
      if (!stored || number_of(i) >= pass_.k.columns) continue;
      visit(state_[sum_of(i)], state_[sum_of(i, 1)],
            *reinterpret_cast<float2*>(stored + number_of(i) * pass_.v.columns + column_));
    }
  }

  // Past the chunk's end they repeat its last token's, which both matrices multiply by zero.
  JAXGGML_FN void load_values(TokenRange tokens) {
    const T* first = static_cast<const T*>(pass_.v.x.data) + pass_.v.at(tokens.first, head_) +
                     (has_columns() ? column_ : 0);
#pragma unroll
    for (int i = 0; i < kOwnTokens; ++i) {
      const uint64_t skipped = uint64_t{min(number_of(i), tokens.count - 1)} * pass_.v.pitch;
      values_[i] = *reinterpret_cast<const Values<T, 2>*>(first + skipped);
    }
  }

  // Rounds 16 tokens or rows from `first` on, to be a left operand.
  JAXGGML_FN static void round(uint32_t (&words)[4], const float* sums, int first) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      words[i] = bfloat_pair(sums[first / 2 + 2 * i], sums[first / 2 + 2 * i + 1]);
  }

  JAXGGML_FN void advance(uint32_t slot, TokenRange tokens, TokenRange next) {
    const uint32_t own = slot + sizeof(KeyHeadChunk);
    const Tile keys{slot}, queries{slot + uint32_t{offsetof(KeyHeadChunk, queries)}};
    const Tile solver{own}, mixer{own + uint32_t{offsetof(ValueHeadChunk, transposed_mixer)}};
    const ValueHeadChunk& decays = shared_at<ValueHeadChunk>(own);
    uint32_t left[4];

    ByToken errors = {}, results = {};
#pragma unroll
    for (int row = 0; row < kChunkKeyColumns; row += 16) {
      round(left, state_, row);
#pragma unroll
      for (int token = 0; token < kChunkTokens; token += 16) {
        keys.multiply_transposed(errors + token / 2, left, token, row);
        queries.multiply_transposed(results + token / 2, left, token, row);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kOwnTokens; ++i) {
      const int token = i / 2, at = sum_of(token, i % 2);
      const float decay = decays.from_start[number_of(token)];
      errors[at] = values_[token][i % 2] - decay * errors[at];
      results[at] *= decay;
    }
    load_values(next);

    ByToken corrections = {};
#pragma unroll
    for (int earlier = 0; earlier < kChunkTokens; earlier += 16) {
      round(left, errors, earlier);
#pragma unroll
      for (int token = earlier; token < kChunkTokens; token += 16) {
        solver.multiply(corrections + token / 2, left, earlier, token);
        mixer.multiply(results + token / 2, left, earlier, token);
      }
    }
    store(tokens, results);

    const float kept = decays.from_start[kChunkTokens - 1];
#pragma unroll
    for (float& value : state_) value *= kept;
#pragma unroll
    for (int earlier = 0; earlier < kChunkTokens; earlier += 16) {
#pragma unroll
      for (int i = earlier / 2; i < earlier / 2 + 8; ++i) {
        corrections[sum_of(i / 2, i % 2)] *= decays.to_end[number_of(i / 2)];
      }
      round(left, corrections, earlier);
#pragma unroll
      for (int row = 0; row < kChunkKeyColumns; row += 16)
        keys.multiply(state_ + row / 2, left, earlier, row);
    }
  }

  JAXGGML_FN void store(TokenRange tokens, const ByToken& results) const {
    const uint32_t count = has_columns() ? tokens.count : 0, pitch = pass_.heads * pass_.v.columns;
    const int64_t first = pass_.out_at(tokens.first, head_) + column_;
    pass_.out.specialize([&](OutputFloats out) JAXGGML_INLINE {
#pragma unroll
      for (int i = 0; i < kOwnTokens; ++i) {
        const Values<float, 2> pair{pass_.scale * results[sum_of(i)],
                                    pass_.scale * results[sum_of(i, 1)]};
        if (number_of(i) < count) store_floats(out, first + uint64_t{number_of(i)} * pitch, pair);
      }
    });
  }

  const DeltaPass& pass_;
  const uint32_t head_, column_;
  float state_[kChunkKeyColumns / 2] = {};
  Values<T, 2> values_[kOwnTokens];
};

struct Arguments : DeltaPass {
  FastDivisor head_blocks, sequence_heads;
  FastDivisor turns;  // So many thread blocks take the same strips of the long sequences in turn.
  bool bulk_copies;
};

JAXGGML_FN void load_chunks(const Arguments& a, const LongSequence& own, uint32_t head,
                            Ring& ring) {
  const auto copy = [&](uint32_t to, const auto* from) {
    if (a.bulk_copies) {
      if (ptx::elect_one())
        ptx::bulk_copy(to, from, sizeof *from, ring.full(), ptx::cache_policy(/*read_once=*/false));
      return;
    }
#pragma unroll 4
    for (uint32_t i = threadIdx.x % 32 * 16; i < sizeof *from; i += 32 * 16) {
      ptx::copy_16(to + i, reinterpret_cast<const uint8_t*>(from) + i);
    }
  };
#pragma unroll 1
  for (uint64_t chunk = own.first_chunk; chunk < own.first_chunk + own.chunks; ++chunk) {
    ring.wait_until_free();
    if (a.bulk_copies && ptx::elect_one()) ptx::expect_bytes(ring.full(), kSlotBytes);
    const uint32_t slot = shared_start() + ring.offset();
    copy(slot, a.key_chunks + chunk * a.key_heads.count + a.key_head_of(head));
    copy(slot + sizeof(KeyHeadChunk), a.value_chunks + chunk * a.heads + head);
    if (!a.bulk_copies) ptx::arrive_after_copies(ring.full());
    ring.advance();
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1) scan_strips(const __grid_constant__ Arguments a) {
  const uint32_t warp = ptx::uniform(threadIdx.x / 32);
  const auto [line, block] = a.head_blocks.divmod(blockIdx.x);
  const auto [turn, head] = a.sequence_heads.divmod(line);
  Ring ring(a.ring, shared_start() + a.ring.slots * kSlotBytes);
  if (threadIdx.x == 0) {
    ring.init(a.bulk_copies ? 1 : 32, 32 * kStripWarps);
    ptx::publish_barriers();
  }
  __syncthreads();
  ptx::wait_for_previous_kernel();
  ptx::let_next_kernel_start();
  for_long_sequences(
      a, turn,
      [&, turn = turn](const LongSequence& own) {
        return a.turns.divmod(own.rank).remainder == turn;
      },
      [&, head = head, block = block](const LongSequence& own) JAXGGML_INLINE {
        if (warp == kStripWarps) return load_chunks(a, own, head, ring);
        StateStrip<T>(a, head, block * kStripWarps + warp).run(own, ring);
      });
  // A thread's copies must not outlive it.
  ptx::commit_copies();
  ptx::wait_for_copies<0>();
}

}  // namespace

void scan_chunks(DeltaPass pass, const Card& card, const Queue& queue) {
  const uint32_t head_blocks = ceil_div(pass.v.columns, kStripWarps * kStripColumns);
  const uint32_t turn_blocks = pass.heads * head_blocks;
  // Few of many ragged sequences are long, so a thread block for each would mostly find nothing.
  const uint32_t turns = pass.layout.is_ragged ? std::clamp(card.multiprocessors / turn_blocks, 1u,
                                                            pass.layout.sequences)
                                               : pass.layout.sequences;
  pass.ring = {0, kSlotBytes, std::min((card.shared_bytes - kRingBarrierBytes) / kSlotBytes, 3u)};
  const int bytes = pass.ring.slots * kSlotBytes + kRingBarrierBytes;
  const void* kernel;
  visit_float_type(pass.v.x.type,
                   [&]<class T>(T) { kernel = reinterpret_cast<const void*>(scan_strips<T>); });
  allow_shared_bytes(kernel, bytes);
  launch(kernel, {dim3(turns * turn_blocks), kThreads, bytes, queue.early()}, queue.stream,
         Arguments{pass, head_blocks, pass.heads, turns, card.path == Path::kHopper});
}

}  // namespace jaxggml::cuda
