#include "cuda/matmul/tokens.h"

#include <algorithm>
#include <cmath>

#include "cuda/launch.h"

namespace jaxggml::cuda {

TokenTiles tiles_of(const Product& product, uint32_t size, std::span<const int> widths,
                    const Groups& groups) {
  const uint32_t jobs = product.jobs, matrices = product.up.count;
  const uint32_t widest = std::ranges::lower_bound(widths, int(size)) - widths.begin();
  if (product.ids) return {size, std::min(jobs, jobs / size + matrices), jobs, widest, groups};
  const uint32_t tokens = jobs / matrices, per_matrix = ceil_div(tokens, size);
  const uint32_t count = matrices * per_matrix;
  return {size, count, count * size, widest, {}, 0, tokens, per_matrix};
}

double likely_tiles(const Product& product, uint32_t size, uint32_t tokens) {
  const double matrices = product.up.count, mean = product.jobs / matrices;
  // An expert's tokens are binomial: nearly Poisson if they are few, and normal if many.
  const double spread = std::sqrt(mean * (1 - 1 / matrices)) + 0.1;
  double tiles = std::max(0.0, std::floor((mean - 5 * spread) / size));
  for (double held = tiles * size + tokens; held < mean + 5 * spread; held += size) {
    tiles += held ? std::erfc((held + 0.5 - mean) / spread * M_SQRT1_2) / 2 : 1 - std::exp(-mean);
  }
  return matrices * tiles;
}

Groups take_groups(Workspace& workspace, uint32_t jobs) {
  constexpr size_t kHalf = Groups::kFixedBytes / 2;
  const size_t bytes = kHalf + round_up(jobs * Groups::kJobBytes, kHalf);
  require_workspace(bytes <= workspace.bytes);
  Groups groups{reinterpret_cast<uint32_t*>(workspace.data),
                reinterpret_cast<TokenTile*>(workspace.data + kHalf)};
  groups.places = reinterpret_cast<Groups::Place*>(groups.tiles + size_t{jobs} * kMostWidths);
  groups.jobs = reinterpret_cast<uint32_t*>(groups.places + jobs);
  workspace = {workspace.data + bytes, workspace.bytes - bytes};
  return groups;
}

}  // namespace jaxggml::cuda
