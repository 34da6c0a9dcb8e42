// ssm_conv on CUDA. A thread takes a few neighbouring channels, and blockIdx.x picks the tokens.
//
// The first thread blocks take a sequence each: the few tokens that reach back into its state, and
// then the new state. So only one thread ever touches a part of the state. The other thread blocks
// take tiles of tokens, without regard to sequences, and need nothing but `x`.
#include "core/recurrent.h"
#include "cuda/floats.cuh"
#include "cuda/launch.h"
#include "cuda/operations.h"
#include "cuda/ptx.cuh"

namespace jaxggml::cuda {
namespace {

constexpr uint32_t kThreads = 128;
constexpr int kTaps = 4;  // A shorter filter takes the last of them.
constexpr int kHistory = kTaps - 1;
constexpr int kTileTokens = 16;

struct Arguments : Convolution {
  Start start;
};

// `x` holds values of type T.
template <class T, int kCount>
class Channels {
 public:
  JAXGGML_FN Channels(const Convolution& conv, uint32_t first)
      : conv_(conv), first_(first), unused_taps_(kTaps - conv.taps) {
    conv.weight.specialize([&](InputFloats weight) {
#pragma unroll
      for (int i = 0; i < kCount * kTaps; ++i) {
        const int channel = i / kTaps, tap = i % kTaps;
        weights_[tap].values[channel] =
            weight[uint64_t{first + channel} * conv.taps + max(tap - unused_taps_, 0)];
      }
    });
    if (conv.bias.data) biases_ = load_floats<kCount>(conv.bias, first);
  }

  JAXGGML_FN void continue_sequence(uint32_t sequence) const {
    const TokenRange tokens = conv_.layout.live(sequence);
    const int32_t slot = conv_.slot_of(sequence);
    const auto state_at = [&](int row) {
      return conv_.state_row(slot, row - unused_taps_) + first_;
    };
    const bool has_state = slot != Recurrence::kNoSlot && tokens.count > 0;
    // The old state, then the first tokens.
    Floats stream[2 * kHistory] = {};
    conv_.old_state().specialize([&](InputFloats state) {
#pragma unroll
      for (int row = 0; row < kHistory; ++row) {
        if (has_state && row >= unused_taps_)
          stream[row] = load_floats<kCount>(state, state_at(row));
      }
    });
    ptx::wait_for_previous_kernel();
    if (tokens.count == 0) return;

    Stored firsts[kHistory], lasts[kHistory];
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      firsts[i] = load(tokens.first + min(i, tokens.count - 1));
      lasts[i] = load(tokens.end() - min(kHistory - i, tokens.count));
    }
#pragma unroll
    for (int i = 0; i < kHistory; ++i) {
      stream[kHistory + i] = widened(firsts[i]);
      if (i < min(tokens.count, conv_.taps - 1)) store(tokens.first + i, convolved(stream + i));
    }
#pragma unroll
    for (int row = 0; row < kHistory; ++row) {
      Floats kept = widened(lasts[row]);
#pragma unroll
      for (int count = 1; row + count < kHistory; ++count) {
        if (tokens.count == count) kept = stream[row + count];
      }
      if (has_state && row >= unused_taps_) store_floats(conv_.state, state_at(row), kept);
    }
  }

  // Each mask has a bit for each token from `first` on.
  JAXGGML_FN void convolve_tile(uint32_t first, uint32_t inner, uint32_t padding) const {
    ptx::wait_for_previous_kernel();
    if (!(inner | padding)) return;
    Stored rows[kHistory + kTileTokens];
#pragma unroll
    for (int i = 0; i < kHistory + kTileTokens; ++i) {
      rows[i] = load(min(max(first + i, +kHistory) - kHistory, conv_.layout.count - 1));
    }
#pragma unroll
    for (int i = 0; i < kTileTokens; ++i) {
      const Floats result = convolved(rows + i);
      if ((inner | padding) >> i & 1) store(first + i, padding >> i & 1 ? Floats{} : result);
    }
  }

 private:
  using Floats = Values<float, kCount>;
  using Stored = Values<T, kCount>;

  JAXGGML_FN uint64_t at(uint32_t token) const { return uint64_t{token} * conv_.channels + first_; }

  JAXGGML_FN Stored load(uint32_t token) const {
    return *reinterpret_cast<const Stored*>(static_cast<const T*>(conv_.x.data) + at(token));
  }

  JAXGGML_FN void store(uint32_t token, const Floats& result) const {
    store_floats(conv_.out, at(token), result);
  }

  JAXGGML_FN static Floats widened(const Stored& row) {
    Floats wide;
#pragma unroll
    for (int i = 0; i < kCount; ++i) wide.values[i] = row[i];
    return wide;
  }

  // Of kTaps rows, the oldest first.
  JAXGGML_FN Floats convolved(const auto* window) const {
    Floats sums = biases_;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        if (tap >= unused_taps_) sums.values[i] += weights_[tap][i] * window[tap][i];
      }
      if (conv_.silu) sums.values[i] = Glu{GluKind::kSwiglu}(sums[i], 1);
    }
    return sums;
  }

  const Convolution& conv_;
  const uint32_t first_;
  const int unused_taps_;
  Floats weights_[kTaps], biases_{};
};

template <class T, int kCount>
__global__ void __launch_bounds__(kThreads) convolve(const __grid_constant__ Arguments a) {
  ptx::let_next_kernel_start();
  if (a.start == Start::kEarly) ptx::wait_for_previous_kernel();
  const uint32_t channel = (blockIdx.y * kThreads + threadIdx.x) * kCount;
  if (blockIdx.x < a.layout.sequences) {
    if (channel < a.channels) Channels<T, kCount>(a, channel).continue_sequence(blockIdx.x);
    return;
  }
  // Each lane finds where one token of the tile belongs.
  const uint32_t first = (blockIdx.x - a.layout.sequences) * kTileTokens;
  const uint32_t token = first + threadIdx.x % kTileTokens, last = a.layout.count - 1;
  const TokenLayout::Place place = a.layout.place_of(min(token, last));
  const uint32_t inner =
      __ballot_sync(~0u, token <= last && place.is_live && place.index >= a.taps - 1);
  const uint32_t padding = __ballot_sync(~0u, token <= last && !place.is_live);
  if (channel < a.channels) Channels<T, kCount>(a, channel).convolve_tile(first, inner, padding);
}

}  // namespace

void ssm_conv(const Convolution& conv, const Queue& queue) {
  if (conv.taps > kTaps) throw std::invalid_argument("the filter has too many taps");
  require_aligned({conv.x.data, conv.bias.data, conv.state.data, conv.out.data});
  const uint32_t count = conv.channels % 4 ? 1 : 4;
  const void* kernel;
  visit_float_type(conv.x.type, [&]<class T>(T) {
    kernel = reinterpret_cast<const void*>(count == 1 ? convolve<T, 1> : convolve<T, 4>);
  });
  const TokenLayout& layout = conv.layout;
  const bool has_tiles = layout.is_ragged || layout.lengths.data || layout.row.count >= conv.taps;
  const uint32_t tiles = has_tiles ? ceil_div<uint32_t>(layout.count, kTileTokens) : 0;
  const dim3 grid(layout.sequences + tiles, ceil_div(conv.channels, count * kThreads));
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = grid, .threads = kThreads, .early = queue.early()}, queue.stream,
         Arguments{conv, queue.start});
}

}  // namespace jaxggml::cuda
