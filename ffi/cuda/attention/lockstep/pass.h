// The contract between the lockstep kernel and the host code that plans its launches.
//
//   turn  The steps that a thread block takes side by side, one for each warp.
//   tile  A turn's keys or values in shared memory, with zeros for whatever the token does not see.
//
// cuda/attention/pass.h defines row, step, split and partial. Each sequence is a pool of its own.
#pragma once

#include "core/rope_store.h"
#include "cuda/attention/pass.h"

namespace jaxggml::cuda {

inline constexpr uint32_t kLockstepRows = 8;
inline constexpr uint32_t kLockstepWarps = 8;
inline constexpr uint32_t kLockstepStep = 16;

// For a kernel that also does the work of the rope_store before it.
inline constexpr uint32_t kMostAppendedColumns = 256;
inline constexpr uint32_t kMostAppendedTokens = 32;  // A warp has a lane for each.

struct LockstepPass : AttentionPass {
  bool clustered;  // Whether each sequence's block groups are a cluster, which merges its partials.
  uint64_t key_position_bytes, value_position_bytes;
  Start start;
  RopeStore store;
};

struct LockstepKernel {
  const void* function;
  uint32_t turn_steps;
  int shared_bytes;
};

LockstepKernel lockstep_kernel(const Attention& attention, Factors factors, bool appends);

}  // namespace jaxggml::cuda
