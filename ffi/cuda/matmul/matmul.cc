// mul_mat and fp8_matmul on the tensor cores: pack, multiply and, if sums were split, finish.
#include <cudaTypedefs.h>

#include <algorithm>
#include <vector>

#include "cuda/format_kernels.h"
#include "cuda/matmul/plan.h"

extern int g_tune[16];

namespace jaxggml::cuda {
namespace {

constexpr size_t kMostWorkspace = 255 << 20;
// Room to split every tile of a wave, and so to fill the largest card.
constexpr size_t kMostSplitBytes = 256 * kTileRows * 256 * sizeof(float);

// The stack as rows of words, for the copy engine to cut boxes of half a tile from.
CUtensorMap boxes_of(const Stack& stack, uint32_t row_pitch, uint32_t box_rows, bool swizzled = false) {
  // Found at run time, so that the module loads on a machine without a driver.
  static const auto encode_map = [] {
    void* function;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                           cudaEnableDefault),
          "finding the driver's tensor maps");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const cuuint64_t pitch = stack.row_bytes;
  const cuuint64_t shape[] = {pitch / 4, cuuint64_t(stack.count) * stack.rows};
  const cuuint32_t box[] = {row_pitch / 4, box_rows}, strides[] = {1, 1};
  CUtensorMap map;
  if (!encode_map ||
      encode_map(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, const_cast<uint8_t*>(stack.data), shape,
                 &pitch, box, strides, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                 CUtensorMapL2promotion((2 + g_tune[7]) % 4), CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE)) {
    throw std::runtime_error("describing the weights to the copy engine failed");
  }
  return map;
}

// Products with a gate in another format are taken apart, and the finish kernel joins them.
std::vector<Product> parts_of(const Product& product) {
  if (!product.gate.data || product.gate.type == product.up.type) return {product};
  std::vector<Product> parts(2, product);
  parts[1].up = product.gate;
  parts[0].gate = parts[1].gate = {};
  return parts;
}

// Runs the thin kernel, and returns true, if the product suits it.
bool run_thin(const Product& product, Workspace workspace, const Card& card, cudaStream_t stream) {
  const Stack& up = product.up;
  const uint32_t tokens = product.jobs / up.count;
  if (!suits_thin(product, card) || g_tune[11]) return false;
  const uint32_t per_matrix = ceil_div<uint32_t>(tokens, kThinTokens);
  const TokenTiles tiles{0, up.count * per_matrix, kThinTokens, tokens, per_matrix};

  std::vector<ThinLaunch> launches;
  for (const Product& part : parts_of(product)) {
    launches.push_back(plan_thin(part, tiles, kernels_of(part.up.type).thin, card));
  }
  const bool partial = launches.size() > 1 || launches[0].pass.splits.count > 1;
  Finishing finishing{product, tiles};
  const uint64_t split_floats = uint64_t{tiles.count} * kThinTokens * up.rows;
  uint64_t floats = 0;
  for (size_t i = 0; partial && i < (product.gate.data ? 2 : 1); ++i) {
    ThinPass& pass = launches[i % launches.size()].pass;
    finishing.sums[i] = pass.sums[i / launches.size()] = {
        reinterpret_cast<float*>(workspace.data) + floats, pass.splits.count, split_floats};
    floats += pass.splits.count * split_floats;
  }
  if (floats * sizeof(float) > workspace.bytes) return false;

  for (auto& [pass, shape] : launches) {
    for (uint32_t i = 0; pass.box_copies && i <= pass.gated; ++i) {
      pass.boxes[i] = boxes_of(i ? pass.product.gate : pass.product.up, pass.row_pitch, kUnitRows);
    }
    const void* kernel = kernels_of(pass.product.up.type).thin.function;
    allow_shared_bytes(kernel, card.shared_bytes);
    launch(kernel, shape, stream, pass);
  }
  if (partial) finish(finishing, /*early=*/card.path == Path::kHopper, stream);
  return true;
}

class Matmul {
 public:
  // With `fp8`, both operands are FP8.
  Matmul(const Product& product, const Fp8Activations* fp8, Path path, cudaStream_t stream)
      : product_(product),
        fp8_(fp8),
        card_(Card::current(path)),
        stream_(stream),
        tokens_(product.jobs / product.up.count),
        kernels_{kernel_for(product.up)} {
    if (product.gate.data && product.gate.type != product.up.type) {
      kernels_.push_back(kernel_for(product.gate));
    }
  }

  void run(Workspace workspace) const {
    require_aligned({product_.up.data, product_.gate.data, product_.x.data, product_.out.data, workspace.data});
    if (!fp8_ && run_thin(product_, workspace, card_, stream_)) return;
    const auto [size, splits, slab] = choose_tiling(product_, kernels_, workspace.bytes, card_);
    const uint32_t per_matrix = ceil_div<uint32_t>(tokens_, size);
    const uint32_t all = per_matrix * product_.up.count;
    for (uint32_t first = 0; first < all; first += slab) {
      const uint32_t count = std::min<uint32_t>(slab, all - first);
      run_slab({first, count, uint32_t(size), tokens_, per_matrix}, splits, workspace.data);
    }
  }

 private:
  MatmulKernel kernel_for(const Stack& stack) const {
    const MatmulKernels all = fp8_ ? fp8_matmul_kernels() : kernels_of(stack.type).matmul;
    const MatmulKernels::Widths& widths = card_.has_wgmma && (!fp8_ || fits_boxes(stack)) ? all.wgmma : all.mma;
    return tokens_ <= uint32_t(widths.narrow.most_tokens) && !g_tune[10] ? widths.narrow : widths.wide;
  }

  // The workspace holds the panels, the tokens' scales, then up's and the gate's partial sums.
  void run_slab(const TokenTiles& tiles, int splits, uint8_t* workspace) const {
    const size_t slots = size_t{tiles.count} * tiles.size, split_floats = slots * product_.up.rows;
    auto* scales =
        reinterpret_cast<float*>(workspace + slots * panel_bytes_per_token(product_.up.columns));
    float* const sums[] = {scales + slots, scales + slots + splits * split_floats};
    const bool mixed = kernels_.size() > 1, partial = mixed || splits > 1;
    Finishing finishing{product_, tiles};

    // A gate in another format is a product of its own, with panels in its own order.
    for (size_t i = 0; i < kernels_.size(); ++i) {
      const Product product = parts_of(product_)[i];
      auto [pass, shape] = plan_matmul(product, tiles, splits, kernels_[i], card_);
      pass.panels.data = workspace;
      pass.panels.token_scales = fp8_ ? scales : nullptr;
      for (size_t j = 0; partial && j < (product.gate.data ? 2 : 1); ++j) {
        finishing.sums[i + j] = pass.sums[j] = {sums[i + j], pass.splits.count, split_floats};
      }
      multiply(pass, shape, kernels_[i]);
    }
    if (partial) finish(finishing, /*early=*/card_.path == Path::kHopper, stream_);
  }

  void multiply(MatmulPass& pass, const LaunchShape& shape, const MatmulKernel& kernel) const {
    const Stack &up = pass.product.up, &gate = pass.product.gate;
    if (pass.box_copies) {
      pass.boxes[0] = boxes_of(up, pass.row_pitch, pass.box_rows, kernel.in_place);
      pass.boxes[1] = gate.data ? boxes_of(gate, pass.row_pitch, pass.box_rows, kernel.in_place) : pass.boxes[0];
    }
    pack({product_.x, fp8_ ? *fp8_ : Fp8Activations{}, uint32_t(up.columns),
          uint32_t(kernel.share_values), kernel.interleaved, pass.tiles, pass.panels},
         stream_);
    allow_shared_bytes(kernel.function, card_.shared_bytes);
    if (!(g_tune[8] & 4))
    launch(kernel.function, shape, stream_, pass);
  }

  const Product& product_;
  const Fp8Activations* const fp8_;
  const Card card_;
  const cudaStream_t stream_;
  const uint32_t tokens_;  // Per matrix.
  std::vector<MatmulKernel> kernels_;
};

}  // namespace

// The planner works within whatever it is given, so this need not know the card.
size_t matmul_workspace(const ProductSize& size) {
  const size_t row_sums = 2 * size.rows * sizeof(float);
  const size_t token_bytes =
      panel_bytes_per_token(size.columns) + sizeof(float) + (size.mixed ? row_sums : 0);
  // Tiles are all of one size, so a matrix's last one may be mostly padding.
  const size_t tokens = size.jobs / size.matrices;
  const size_t slots = size.matrices * (round_up<size_t>(tokens, 32) + std::min<size_t>(tokens, 256));
  const size_t wanted = slots * token_bytes + std::min(kMostSplitBytes, slots * kMostSplits * row_sums);
  return std::max(std::min(wanted, kMostWorkspace), 32 * token_bytes);
}

void matmul(const Product& product, Workspace workspace, Path path, cudaStream_t stream) {
  Matmul(product, nullptr, path, stream).run(workspace);
}

void matmul(const Fp8Product& product, Workspace workspace, Path path, cudaStream_t stream) {
  Matmul(product, &product.activations, path, stream).run(workspace);
}

}  // namespace jaxggml::cuda
