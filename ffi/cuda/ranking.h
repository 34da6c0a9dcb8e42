// Routing with a thread for each expert, for few tokens, whose time is that of the longest chain of
// instructions.
#pragma once

#include "core/problems.h"

namespace jaxggml::cuda {

inline constexpr uint32_t kMostRankedExperts = 512, kMostRankedTokens = 128;

inline bool suits_ranking(const Routing& routing) {
  const bool is_plain =
      routing.top_groups >= routing.groups && (routing.sigmoid || !routing.bias.data);
  return is_plain && routing.experts <= kMostRankedExperts && routing.used <= 32 &&
         routing.tokens <= kMostRankedTokens;
}

constexpr uint32_t ranking_threads(const Routing& routing) {
  return round_up(routing.experts, 32u);
}
constexpr uint32_t ranking_shared_bytes(const Routing& routing) {
  return 20 * ranking_threads(routing) + 256;
}

}  // namespace jaxggml::cuda
