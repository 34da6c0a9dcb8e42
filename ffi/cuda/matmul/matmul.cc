// mul_mat and fp8_matmul on the tensor cores. Each is the thin kernel, or pack and the tiled
// kernel; then, if that left partial sums, the finish kernel.
#include <algorithm>
#include <vector>

#include "cuda/format_kernels.h"
#include "cuda/matmul/copies.h"
#include "cuda/matmul/plan.h"
#include "cuda/matmul/thin_plan.h"

namespace jaxggml::cuda {
namespace {

constexpr size_t kMostWorkspace = 255 << 20;
constexpr size_t kMostTileTokens = 256;
// The partial sums of one wave of the widest tiles, on a card larger than any so far.
constexpr size_t kMostSplitBytes = 256 * kTileRows * kMostTileTokens * sizeof(float);

// A gate in another format is a product of its own, which the finish kernel joins with up's.
std::vector<Product> take_apart(const Product& product) {
  require_aligned({product.up.data, product.gate.data, product.x.data, product.out.data});
  if (!product.gate.data || product.gate.type == product.up.type) return {product};
  std::vector<Product> parts(2, product);
  parts[1].up = product.gate;
  parts[0].gate = parts[1].gate = {};
  return parts;
}

TokenTiles all_tiles(const Product& product, uint32_t size) {
  const uint32_t tokens = product.jobs / product.up.count, per_matrix = ceil_div(tokens, size);
  return {0, product.up.count * per_matrix, size, tokens, per_matrix};
}

// Hands out room for partial sums, up's first, and remembers them for the finish kernel.
class SumsInWorkspace {
 public:
  SumsInWorkspace(const Product& product, const TokenTiles& tiles, uint8_t* room)
      : finishing_{product, tiles}, room_(reinterpret_cast<float*>(room)) {}

  void give_to(auto& pass) {
    const TokenTiles& tiles = finishing_.tiles;
    const uint64_t split_floats = uint64_t{tiles.count} * tiles.size * pass.product.up.rows;
    for (int i = 0; i < (pass.product.gate.data ? 2 : 1); ++i) {
      finishing_.sums[matrices_++] =
          pass.sums[i] = {room_ + floats_, pass.splits.count, split_floats};
      floats_ += pass.splits.count * split_floats;
    }
  }

  size_t bytes() const { return floats_ * sizeof(float); }

  void finish(const Card& card, cudaStream_t stream) const {
    if (matrices_) cuda::finish(finishing_, /*early=*/card.path == Path::kHopper, stream);
  }

 private:
  Finishing finishing_;
  float* const room_;
  uint64_t floats_ = 0;
  int matrices_ = 0;
};

// False if the partial sums would overflow the workspace.
bool run_thin(const Product& product, Workspace workspace, const Card& card, cudaStream_t stream) {
  const TokenTiles tiles = all_tiles(product, kThinTokens);
  const std::vector<Product> parts = take_apart(product);
  SumsInWorkspace sums(product, tiles, workspace.data);
  std::vector<ThinLaunch> launches;
  for (const Product& part : parts) {
    launches.push_back(plan_thin(part, tiles, kernels_of(part.up.type).thin, card));
    ThinPass& pass = launches.back().pass;
    if (parts.size() > 1 || pass.splits.count > 1) sums.give_to(pass);
  }
  if (sums.bytes() > workspace.bytes) return false;

  for (const auto& [pass, shape] : launches) {
    const void* kernel = kernels_of(pass.product.up.type).thin.function;
    allow_shared_bytes(kernel, card.shared_bytes);
    launch(kernel, shape, stream, pass);
  }
  sums.finish(card, stream);
  return true;
}

MatmulKernel tiled_kernel(const Product& product, bool fp8, const Card& card) {
  const MatmulKernels all = fp8 ? fp8_matmul_kernels() : kernels_of(product.up.type).matmul;
  // For FP8, `wgmma` reads the weights where the copy engine has put them.
  const auto& [narrow, wide] =
      card.has_wgmma && (!fp8 || fits_boxes(product.up)) ? all.hopper : all.any;
  return product.jobs / product.up.count <= uint32_t(narrow.widths.back()) ? narrow : wide;
}

// With `fp8`, both operands are FP8. The workspace holds a slab of token tiles at a time: their
// panels, their scales, then their partial sums.
void run_tiled(const Product& product, const Fp8Activations* fp8, Workspace workspace,
               const Card& card, cudaStream_t stream) {
  require_aligned({workspace.data});
  std::vector<Part> parts;
  for (const Product& part : take_apart(product))
    parts.push_back({part, tiled_kernel(part, fp8, card)});
  const Tiling tiling = choose_tiling(parts, workspace.bytes, card);
  const uint32_t columns = product.up.columns;

  TokenTiles slab = all_tiles(product, tiling.tile_tokens);
  for (const uint32_t end = slab.count; slab.first < end; slab.first += slab.count) {
    slab.count = std::min(tiling.slab_tiles, end - slab.first);
    const size_t tokens = size_t{slab.count} * slab.size;
    uint8_t* const scales = workspace.data + tokens * panel_bytes_per_token(columns);
    SumsInWorkspace sums(product, slab, scales + tokens * sizeof(float));
    for (const Part& part : parts) {
      auto [pass, shape] = plan_matmul(part, slab, tiling.splits, card);
      pass.panels.data = workspace.data;
      pass.panels.token_scales = fp8 ? reinterpret_cast<float*>(scales) : nullptr;
      if (parts.size() > 1 || pass.splits.count > 1) sums.give_to(pass);
      pack({.x = product.x,
            .fp8 = fp8 ? *fp8 : Fp8Activations{},
            .columns = columns,
            .share_values = uint32_t(part.kernel.share_values),
            .interleaved = part.kernel.warpgroups && !part.kernel.in_place,
            .tiles = slab,
            .panels = pass.panels},
           stream);
      allow_shared_bytes(part.kernel.function, card.shared_bytes);
      launch(part.kernel.function, shape, stream, pass);
    }
    sums.finish(card, stream);
  }
}

}  // namespace

// The planners work within whatever they are given, so this need not know the card.
size_t matmul_workspace(const ProductSize& size) {
  const size_t row_sums = 2 * size.rows * sizeof(float);
  const size_t token_bytes =
      panel_bytes_per_token(size.columns) + sizeof(float) + (size.mixed ? row_sums : 0);
  // Tiles are all of one size, so a matrix's last one may be mostly padding.
  const size_t tokens = size.jobs / size.matrices;
  const size_t padded =
      size.matrices * (round_up<size_t>(tokens, 32) + std::min(tokens, kMostTileTokens));
  const size_t split_bytes = std::min(kMostSplitBytes, padded * kMostSplits * row_sums);
  return std::max(std::min(padded * token_bytes + split_bytes, kMostWorkspace),
                  kFewestTileTokens * token_bytes);
}

void matmul(const Product& product, Workspace workspace, Path path, cudaStream_t stream) {
  const Card card = Card::current(path);
  if (suits_thin(product, card) && run_thin(product, workspace, card, stream)) return;
  run_tiled(product, nullptr, workspace, card, stream);
}

void matmul(const Fp8Product& product, Workspace workspace, Path path, cudaStream_t stream) {
  run_tiled(product, &product.activations, workspace, Card::current(path), stream);
}

}  // namespace jaxggml::cuda
