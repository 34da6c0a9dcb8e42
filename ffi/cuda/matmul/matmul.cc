// Launches the products that run on the tensor cores. A product is either the small-batch kernel,
// or the pack kernel and then the tiled kernel; with expert ids, the grouping kernel precedes those
// two. If partial sums are left, as they always are by the first, the finish kernel follows.
#include <algorithm>
#include <vector>

#include "cuda/format_kernels.h"
#include "cuda/joint.h"
#include "cuda/matmul/copies.h"
#include "cuda/matmul/exact.h"
#include "cuda/matmul/finish.h"
#include "cuda/matmul/plan.h"
#include "cuda/matmul/routed_slabs.h"
#include "cuda/matmul/small_batch/plan.h"

namespace jaxggml::cuda {
namespace {

constexpr size_t kMostWorkspace = 255 << 20;
constexpr size_t kMostTileTokens = 256;
// The partial sums of one wave of the widest tiles, on a card larger than any so far.
constexpr size_t kMostSplitBytes = 256 * kTileRows * kMostTileTokens * sizeof(float);

constexpr uint32_t kFinishBlocks = 3;  // What fills a multiprocessor's registers.

// A gate in another format is a product of its own, which the finish kernel joins with up's.
std::vector<Product> take_apart(const Product& product) {
  if (!product.gate.data || product.gate.type == product.up.type) return {product};
  std::vector<Product> parts(2, product);
  parts[1].up = product.gate;
  parts[0].gate = parts[1].gate = {};
  return parts;
}

// Hands out room for partial sums, up's first, and remembers them for the finish kernel.
class SumsInWorkspace {
 public:
  SumsInWorkspace(const Product& product, const TokenTiles& tiles, uint8_t* room)
      : finishing_{product, tiles, product.ids != nullptr}, room_(reinterpret_cast<float*>(room)) {}

  void give_to(MatmulPass& pass) {
    const uint64_t split_floats = uint64_t{finishing_.tiles.slots} * pass.product.up.rows;
    for (int i = 0; i < (pass.product.gate.data ? 2 : 1); ++i) {
      finishing_.sums[matrices_++] =
          pass.sums[i] = {room_ + floats_, pass.splits.count, split_floats};
      floats_ += pass.splits.count * split_floats;
    }
  }

  void finish(const Card& card, cudaStream_t stream) const {
    if (matrices_)
      cuda::finish({&finishing_, 1}, kFinishBlocks * card.multiprocessors, card, stream);
  }

 private:
  Finishing finishing_;
  float* const room_;
  uint64_t floats_ = 0;
  int matrices_ = 0;
};

struct TiledPlan {
  bool narrow;
  std::vector<Part> parts;
  Tiling tiling;
};

TiledPlan plan_kernel(const Product& product, bool fp8, bool narrow, size_t workspace_bytes,
                      const Card& card, uint32_t tile_tokens = 0) {
  std::vector<Part> parts;
  for (const Product& part : take_apart(product)) {
    const MatmulKernels all = fp8 ? fp8_matmul_kernels() : kernels_of(part.up.type).matmul;
    // For FP8, `wgmma` reads the weights where the TMA has put them.
    const auto& kernels = card.has_wgmma && (!fp8 || fits_boxes(part.up)) ? all.hopper : all.any;
    parts.push_back({part, narrow ? kernels.narrow : kernels.wide});
  }
  return {narrow, parts, choose_tiling(parts, workspace_bytes, card, tile_tokens)};
}

TiledPlan plan_tiled(const Product& product, bool fp8, size_t workspace_bytes, const Card& card) {
  const auto plan_for = [&](bool narrow) {
    return plan_kernel(product, fp8, narrow, workspace_bytes, card);
  };
  if (!product.ids) return plan_for(product.jobs / product.up.count <= kMostNarrowTokens);
  const TiledPlan narrow = plan_for(true), wide = plan_for(false);
  return narrow.tiling.cycles <= wide.tiling.cycles ? narrow : wide;
}

void start(const Part& part, const MatmulLaunch& own, const Card& card, const Queue& queue) {
  allow_shared_bytes(part.kernel.function, card.shared_bytes);
  launch(part.kernel.function, own.shape, queue.stream, own.pass);
}

// With `fp8`, both operands are FP8. The workspace holds a slab of token tiles at a time: their
// panels, their scales, then their partial sums.
void run_tiled(const Product& product, const Fp8Activations* fp8, Workspace workspace,
               const Card& card, const Queue& queue) {
  const Groups groups = product.ids ? take_groups(workspace, product.jobs) : Groups{};
  const auto [narrow, parts, tiling] = plan_tiled(product, fp8, workspace.bytes, card);
  require_workspace(tiling.slab_tiles > 0);
  const uint32_t columns = product.up.columns;
  const std::span<const int> widths = parts[0].kernel.widths;
  const TokenTiles all = tiles_of(product, tiling.tile_tokens, widths, groups);
  if (product.ids) group(product, all, widths, card.multiprocessors, queue);

  for (uint32_t first = 0; first < all.count; first += tiling.slab_tiles) {
    const TokenTiles slab =
        product.ids ? all : all.part(first, std::min(tiling.slab_tiles, all.count - first));
    const size_t tokens = slab.slots;
    uint8_t* const scales = workspace.data + tokens * panel_bytes_per_token(columns);
    SumsInWorkspace sums(product, slab, scales + tokens * sizeof(float));
    for (const Part& part : parts) {
      MatmulLaunch own = plan_matmul(part, slab, tiling.splits, card);
      Panels& panels = own.pass.panels;
      panels.data = workspace.data;
      panels.token_scales = fp8 ? reinterpret_cast<float*>(scales) : nullptr;
      if (parts.size() > 1 || own.pass.splits.count > 1) sums.give_to(own.pass);
      pack({product, fp8 ? *fp8 : Fp8Activations{}, slab, panels},
           /*early=*/queue.early() || (product.ids && card.path == Path::kHopper), queue.stream);
      start(part, own, card, queue);
    }
    sums.finish(card, queue.stream);
  }
}

// Both products of gated experts on the same tiles, so that the jobs are grouped once, and the
// first product writes the second one's panels. False if their kernels cannot work that way.
bool run_on_same_tiles(const Product& hidden, const Product& down, uint8_t* down_panels,
                       Workspace workspace, const Card& card, const Queue& queue) {
  const Groups groups = take_groups(workspace, hidden.jobs);
  const auto [narrow, parts, tiling] = plan_tiled(hidden, /*fp8=*/false, workspace.bytes, card);
  if (parts.size() > 1 || tiling.splits != 1) return false;
  const TiledPlan next =
      plan_kernel(down, /*fp8=*/false, narrow, workspace.bytes, card, tiling.tile_tokens);
  if (!next.tiling.slab_tiles) return false;

  const std::span<const int> widths = parts[0].kernel.widths;
  const TokenTiles tiles = tiles_of(hidden, tiling.tile_tokens, widths, groups);
  MatmulLaunch first = plan_matmul(parts[0], tiles, 1, card);
  MatmulLaunch second = plan_matmul(next.parts[0], tiles, next.tiling.splits, card);
  first.pass.panels.data = workspace.data, second.pass.panels.data = down_panels;
  first.pass.next = second.pass.panels;
  SumsInWorkspace sums(down, tiles, workspace.data);
  if (second.pass.splits.count > 1) sums.give_to(second.pass);

  group(down, tiles, widths, card.multiprocessors, queue);
  pack({hidden, {}, tiles, first.pass.panels}, /*early=*/card.path == Path::kHopper, queue.stream);
  start(parts[0], first, card, queue);
  start(next.parts[0], second, card, queue);
  sums.finish(card, queue.stream);
  return true;
}

bool is_small_batch(const Product& product, Workspace workspace, const Card& card) {
  return suits_small_batch(product, card) && small_batch_workspace(product) <= workspace.bytes;
}

void run(const Product& product, Workspace workspace, const Card& card, const Queue& queue) {
  if (is_small_batch(product, workspace, card))
    return run_small_batch({&product, 1}, {&workspace, 1}, card, queue);
  run_tiled(product, nullptr, workspace, card, queue);
}

// The least workspace for each job.
size_t job_bytes(int64_t rows, int64_t columns, bool mixed, bool routed) {
  return panel_bytes_per_token(columns) + (1 + 2 * rows * mixed) * sizeof(float) +
         routed * Groups::kJobBytes;
}

// With ids: the jobs that the workspace holds at once.
size_t slab_jobs(const Product& product, Workspace workspace) {
  const Stack &up = product.up, &gate = product.gate;
  const size_t each =
      job_bytes(up.rows, up.columns, gate.data && gate.type != up.type, /*routed=*/true);
  require_workspace(workspace.bytes >= Groups::kFixedBytes + product.set_size.count * each);
  return (workspace.bytes - Groups::kFixedBytes) / each;
}

std::vector<Product> slabs_of(const Product& product, size_t jobs) {
  return routed_slabs(product, jobs, bytes_of(product.x.type));
}

void require_aligned(const Product& product, Workspace workspace) {
  cuda::require_aligned({product.up.data, product.gate.data, product.x.data, product.norm.gain.data,
                         product.out.data, workspace.data});
}

}  // namespace

// The planners work within whatever they are given, so this need not know the card.
size_t matmul_workspace(const ProductSize& size) {
  const bool routed = size.used;
  const size_t each = job_bytes(size.rows, size.columns, size.mixed(), routed);
  // Without ids, tiles take equal room, so a matrix's last one may be mostly padding.
  const size_t tokens = size.jobs / size.matrices;
  const size_t slots =
      routed ? size.jobs
             : size.matrices * (round_up<size_t>(tokens, 32) + std::min(tokens, kMostTileTokens));
  const size_t split_bytes =
      std::min(kMostSplitBytes, slots * kMostSplits * 2 * size.rows * sizeof(float));
  const size_t least = (routed ? size.used : kFewestTileTokens) * each;
  const size_t wanted = std::max(slots * each + split_bytes, small_batch_workspace(size));
  return std::max(std::min(wanted, kMostWorkspace), least) + routed * Groups::kFixedBytes;
}

void matmul(const Product& product, Workspace workspace, const Queue& queue) {
  require_aligned(product, workspace);
  const Card card = Card::current(queue.path);
  if (product.exact) return multiply_exactly(product, card, queue);
  if (!product.ids) return run(product, workspace, card, queue);
  for (const Product& slab : slabs_of(product, slab_jobs(product, workspace)))
    run(slab, workspace, card, queue);
}

void gated_experts(const Product& hidden, const Product& down, Workspace workspace,
                   const Queue& queue) {
  require_aligned(hidden, workspace), require_aligned(down, workspace);
  const Card card = Card::current(queue.path);
  const size_t jobs = std::min(slab_jobs(hidden, workspace), slab_jobs(down, workspace));
  const std::vector<Product> firsts = slabs_of(hidden, jobs), seconds = slabs_of(down, jobs);
  auto* const panels = static_cast<uint8_t*>(hidden.out.data);
  for (size_t i = 0; i < firsts.size(); ++i) {
    if (!is_small_batch(firsts[i], workspace, card) &&
        run_on_same_tiles(firsts[i], seconds[i], panels, workspace, card, queue))
      continue;
    run(firsts[i], workspace, card, queue);
    run(seconds[i], workspace, card, queue.then(Start::kReadAhead));
  }
}

void joint_matmul(std::span<const Product> products, std::span<const Workspace> workspaces,
                  const Queue& queue) {
  const Card card = Card::current(queue.path);
  const Product& first = products[0];
  const auto can_join = [&](const Product& own) {
    return !(own.exact || own.gate.data) && suits_small_batch(own, card) &&
           own.jobs == first.jobs && own.x.data == first.x.data &&
           own.norm.gain.data == first.norm.gain.data;
  };
  if (products.size() > kMostJoinedProducts || !std::ranges::all_of(products, can_join)) {
    throw std::invalid_argument("these products cannot share a launch");
  }
  for (size_t i = 0; i < products.size(); ++i) require_aligned(products[i], workspaces[i]);
  run_small_batch(products, workspaces, card, queue);
}

void matmul(const Fp8Product& product, Workspace workspace, const Queue& queue) {
  require_aligned(product, workspace);
  if (product.norm.gain.data) throw std::invalid_argument("this product cannot apply a norm");
  const Card card = Card::current(queue.path);
  if (!card.has_fp8_cores) {
    throw std::invalid_argument("this program's FP8 product needs kernels for sm_89 or newer");
  }
  run_tiled(product, &product.activations, workspace, card, queue);
}

}  // namespace jaxggml::cuda
