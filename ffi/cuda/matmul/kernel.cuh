// The tiled matmul kernel. Loader warps stream the weights, still quantized, and the panels of
// activations into two ring buffers. The other warps decode 16 rows each into registers, which the
// tensor cores multiply.
//
// `Operand` decodes (operands.cuh). `Family` has an engine for each width (mma.cuh, wgmma.cuh).
#pragma once

#include "cuda/grid.cuh"
#include "cuda/matmul/loaders.cuh"
#include "cuda/matmul/mma.cuh"
#include "cuda/matmul/multiplier.cuh"
#include "cuda/matmul/wgmma.cuh"

namespace jaxggml::cuda {

template <class OperandType, class EngineFamily, int kThreadGroupCount>
struct MatmulShape {
  using Operand = OperandType;
  using Family = EngineFamily;
  static constexpr int kThreadGroups = kThreadGroupCount;
  static constexpr int kWarps = kThreadGroups * kThreadGroupWarps;  // Those that multiply.
  static constexpr int kThreads = 32 * (kWarps + kLoaderWarps);
  static constexpr int kStepPanels = Operand::kStepValues * (Operand::kFp8 ? 1 : 2) / kPanelBytes;
  static constexpr int kStagePanels = kThreadGroups * kStepPanels;
  static constexpr int kStageValues = kThreadGroups * Operand::kStepValues;
  static constexpr int kStageBytes = kThreadGroups * Operand::kStepBytes;
  // Narrow panels are small enough to travel a stage at a time, which saves waits.
  static constexpr int kSlotPanels = Family::Widths::kMost <= kMostNarrowTokens ? kStagePanels : 1;
  static_assert(kThreadGroups == 1 || kSlotPanels == kStagePanels);

  // For each token: a word for each warp that stores, then the second thread group's sums.
  static constexpr int kScratchFloats = kThreadGroupWarps + (kThreadGroups - 1) * kTileRows;
};

template <class Shape>
JAXGGML_FN void run_matmul(const MatmulPass& pass, uint8_t* shared) {
  using Operand = Shape::Operand;
  using Family = Shape::Family;
  constexpr int kMultiplierThreads = 32 * Shape::kWarps;
  const uint32_t warp = ptx::uniform(threadIdx.x / 32), base = ptx::shared_address(shared);
  const int loader = warp - Shape::kWarps;
  const Ring weights(pass.shared.weights, base + pass.shared.barriers);
  const Ring panels(pass.shared.panels, base + pass.shared.barriers + kRingBarrierBytes);

  if (loader < 0) {
    start_copying_grid<Operand>(shared + pass.shared.grid, kMultiplierThreads);
  } else if (loader < 2) {
    if (pass.box_copies) ptx::prefetch_tensor_map(&pass.boxes[loader]);
  } else if (loader == 2 && ptx::elect_one()) {
    weights.init(weight_fillers<Shape>(pass), kMultiplierThreads);
    panels.init(panel_fillers(pass),
                Family::kWarpgroups ? Shape::kWarps * pass.cluster : kMultiplierThreads);
    ptx::publish_barriers();
  }
  __syncthreads();
  if (pass.cluster > 1) ptx::sync_cluster();
  ptx::let_next_kernel_start();

  if (loader >= 0) {
    if constexpr (Family::kWarpgroups) ptx::shrink_registers<40>();
    if (32 * loader >= weight_loader_threads(pass)) {
      load_panels<Shape>(pass, panels, base);
    } else if (!Operand::kInPlace && !pass.box_copies) {
      load_weight_chunks<Shape>(pass, weights, base, threadIdx.x - kMultiplierThreads);
    } else if (loader == 0) {
      load_weight_boxes<Shape>(pass, weights, base);
    }
    // A thread's copies must not outlive it.
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  } else {
    if constexpr (Family::kWarpgroups) ptx::grow_registers<232>();
    if constexpr (Operand::kGridBytes > 0) {
      ptx::wait_for_copies<0>();
      ptx::sync_first<kMultiplierThreads>();
    }
    // Two warps to a scheduler are too few to hide a branch, so each width has loops of its own.
    // With the choice inside the loop over items, ptxas runs out of registers.
    Multiplier<Shape> multiplier(pass, shared, weights, panels, warp);
    Turns turns(pass);
    Family::Widths::for_each([&](uint32_t index, auto width) JAXGGML_INLINE {
      using Engine = Family::template Engine<width>;
      if (index > pass.tiles.widest) return;
      turns.take(index,
                 [&](const Item& item) JAXGGML_INLINE { multiplier.template run<Engine>(item); });
    });
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    matmul_pass(const __grid_constant__ MatmulPass pass) {
  extern __shared__ __align__(1024) uint8_t matmul_shared[];
  if constexpr (Shape::Family::kAvailable) {
    run_matmul<Shape>(pass, matmul_shared);
  } else {
    __trap();  // The host never chooses what the card lacks.
  }
}

template <class Operand, class Family, int kThreadGroups = 1>
MatmulKernel matmul_kernel() {
  using Shape = MatmulShape<Operand, Family, kThreadGroups>;
  return {.function = reinterpret_cast<const void*>(matmul_pass<Shape>),
          .widths = Family::Widths::kAll,
          .threads = Shape::kThreads,
          .stage_values = Shape::kStageValues,
          .stage_bytes = Shape::kStageBytes,
          .stage_panels = Shape::kStagePanels,
          .slot_panels = Shape::kSlotPanels,
          .fragment_values = Operand::kFragmentValues,
          .grid_bytes = Operand::kGridBytes,
          .scratch_bytes = Shape::kScratchFloats * Family::Widths::kMost * sizeof(float),
          .thread_groups = kThreadGroups,
          .warpgroups = Family::kWarpgroups,
          .in_place = Operand::kInPlace};
}

// Narrow tiles use `mma` on Hopper too, where each `wgmma` holds up decoding for a dozen cycles. A
// second thread group hides their latencies. It doubles a stage, so only compact formats have room
// for it.
template <class Operand>
MatmulKernels matmul_kernels() {
  constexpr int kThreadGroups = Operand::kStepBytes <= 210 ? 2 : 1;
  return {
      .any = {matmul_kernel<Operand, NarrowMma<false>>(), matmul_kernel<Operand, WideMma<false>>()},
      .hopper = {matmul_kernel<Operand, NarrowMma<false>, kThreadGroups>(),
                 matmul_kernel<Operand, WideWgmma>()}};
}

}  // namespace jaxggml::cuda
