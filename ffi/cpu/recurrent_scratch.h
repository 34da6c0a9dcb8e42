// The scratch that recurrent.cc gives to an instruction set's kernels.
#pragma once

#include "core/recurrent.h"

namespace jaxggml::cpu {

// The channels of a convolution that one task takes.
inline constexpr uint32_t kConvChannels = 512;

// Rows of kConvChannels: the weights and the latest tokens by tap, the biases, and the results.
constexpr int64_t conv_scratch_floats(const Convolution& conv) {
  return (2 * int64_t{conv.taps} + 2) * kConvChannels;
}

// The tokens of a delta net that share a pass over the state.
inline constexpr int kDeltaChunk = 16;

// Offsets in floats. Rows are padded with zeros to whole pairs of registers.
struct DeltaScratch {
  static constexpr int64_t kPadding = 16;

  constexpr explicit DeltaScratch(const DeltaNet& net)
      : key_pitch(round_up<int64_t>(net.k.columns, kPadding)),
        value_pitch(round_up<int64_t>(net.v.columns, kPadding)) {}

  const int64_t key_pitch, value_pitch;
  const int64_t state = 0;
  const int64_t probes = state + key_pitch * value_pitch;
  const int64_t readings = probes + 2 * kDeltaChunk * key_pitch;
  const int64_t values = readings + 2 * kDeltaChunk * value_pitch;
  const int64_t fading_keys = values + value_pitch;
  const int64_t decays = fading_keys + key_pitch * kDeltaChunk;
  const int64_t gains = decays + key_pitch;
  const int64_t floats = gains + 2 * key_pitch;
};

}  // namespace jaxggml::cpu
