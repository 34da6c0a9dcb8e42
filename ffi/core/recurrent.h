// Describes the calls of ssm_conv and gated_delta_net, for both CPU and CUDA.
#pragma once

#include "core/problems.h"
#include "core/sequences.h"

namespace jaxggml {

// Sequences that each continue from a state, and leave the next one in its place. Padding gives
// zeros, and a sequence without tokens leaves its state alone.
struct Recurrence {
  static constexpr int32_t kNoSlot = -1;

  TokenLayout layout;
  const int32_t* slots = nullptr;  // Without them, each sequence has the state of its own number.
  uint32_t states = 0;

  // With kNoSlot, the sequence starts from zeros and stores nothing.
  JAXGGML_FN int32_t slot_of(uint32_t sequence) const {
    const uint32_t slot = slots ? slots[sequence] : sequence;
    return slot < states ? int32_t(slot) : kNoSlot;
  }
};

struct Convolution : Recurrence {
  InputFloats x;       // [tokens, channels], as is `out`.
  InputFloats weight;  // [channels, taps]
  InputFloats bias;    // Optional.
  OutputFloats state;  // [states, taps - 1, channels]
  OutputFloats out;
  uint32_t channels = 0, taps = 0;
  bool silu = false;

  JAXGGML_FN InputFloats old_state() const { return {state.data, state.type}; }

  JAXGGML_FN int64_t state_row(int32_t slot, uint32_t row) const {
    return (int64_t{slot} * (taps - 1) + row) * channels;
  }
};

// The queries, the keys or the values. They may lie side by side in the rows of one array.
struct TokenHeads {
  InputFloats x;
  uint32_t pitch = 0;  // From one token to the next.
  uint32_t columns = 0;
  Norm norm;

  JAXGGML_FN int64_t at(uint32_t token, uint32_t head) const {
    return int64_t{token} * pitch + head * columns;
  }
};

struct DeltaNet : Recurrence {
  TokenHeads q, k, v;
  InputFloats g, beta;  // [tokens, heads]
  InputFloats g_gain;   // [heads], optional.
  bool beta_is_logit = false;
  float* state = nullptr;  // [states, heads, k.columns, v.columns]
  OutputFloats out;        // [tokens, heads, v.columns]
  uint32_t heads = 0;
  FastDivisor key_heads, group;  // A group is the value heads that share a key head.
  bool tiled_heads = false;
  bool exact = false;
  float scale = 1;

  JAXGGML_FN uint32_t key_head_of(uint32_t head) const {
    return tiled_heads ? key_heads.divmod(head).remainder : group.divmod(head).quotient;
  }

  JAXGGML_FN uint32_t head_in_group(uint32_t key_head, uint32_t index) const {
    return tiled_heads ? index * key_heads.count + key_head : key_head * group.count + index;
  }

  JAXGGML_FN int64_t gate_at(uint32_t token, uint32_t head) const {
    return int64_t{token} * heads + head;
  }

  JAXGGML_FN float g_gain_of(uint32_t head) const { return g_gain.data ? g_gain[head] : 0; }

  // The two gates, from what `g` and `beta` hold.
  JAXGGML_FN float log_decay(float given, float gain) const {
    return g_gain.data ? gain * (fmaxf(given, 0) + log1pf(expf(-fabsf(given)))) : given;
  }
  JAXGGML_FN float strength(float given) const {
    return beta_is_logit ? 1 / (1 + expf(-given)) : given;
  }

  JAXGGML_FN int64_t out_at(uint32_t token, uint32_t head) const {
    return gate_at(token, head) * v.columns;
  }

  // Null if the sequence has no slot.
  JAXGGML_FN float* state_of(uint32_t sequence, uint32_t head) const {
    const int32_t slot = slot_of(sequence);
    if (slot == kNoSlot) return nullptr;
    return state + (int64_t{slot} * heads + head) * k.columns * v.columns;
  }
};

}  // namespace jaxggml
