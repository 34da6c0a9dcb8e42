// Decides how soft_max divides its rows among threads and thread blocks.
#pragma once

#include "core/soft_max.h"
#include "cuda/card.h"

namespace jaxggml::cuda {

// A thread group holds one segment of a row in registers.
struct SoftMaxPlan {
  static constexpr uint32_t kMostThreads = 1024;
  static constexpr uint32_t kMostInCluster = 8;

  uint32_t width;   // Values in one load: 16 bytes of them, or one if rows are not so aligned.
  uint32_t lanes;   // Threads whose loads are neighbours.
  uint32_t values;  // Of each thread.
  // The threads in a group: a power of two up to a warp, or the whole warps of a thread block.
  uint32_t thread_group;
  uint32_t segments;  // Of each row.
  bool cluster;       // Whether a row's segments meet in a cluster. Otherwise they take two passes.
  bool mask_first;    // Whether to wait for the mask, so as not to read what it hides.
  bool early;         // Whether the second pass is a programmatic dependent launch.
};

SoftMaxPlan plan_soft_max(const SoftMax& problem, const Card& card);

void launch_soft_max(const SoftMax& problem, const SoftMaxPlan& plan, Workspace workspace,
                     cudaStream_t stream);

}  // namespace jaxggml::cuda
