// The matmul kernel. Loader warps stream the weights, still in their blocks, and the panels into
// two rings. The other warps decode 16 rows each into registers, which the tensor cores multiply.
//
// `Operand` decodes (operands.cuh), and `Engine` multiplies (mma.cuh or wgmma.cuh).
#pragma once

#include "cuda/grid.cuh"
#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/loaders.cuh"
#include "cuda/matmul/mma.cuh"
#include "cuda/matmul/panels.cuh"
#include "cuda/matmul/wgmma.cuh"

#define STAGESx
#define STAMP_(p, i) if (p.stamps && threadIdx.x == 0) { if (blockIdx.x == 5) p.stamps[i] = clock64(); if (i == 0 || i == 5) { long long t; asm volatile("mov.u64 %0, %globaltimer;" : "=l"(t)); p.stamps[64 + 2 * blockIdx.x + (i > 0)] = t; } }
#define STAMP(i) STAMP_(pass, i)
namespace jaxggml::cuda {

template <class OperandType, class EngineFamily, int kTeamCount>
struct MatmulShape {
  using Operand = OperandType;
  using Family = EngineFamily;
  static constexpr int kTeams = kTeamCount;
  static constexpr int kWarps = kTeams * kTeamWarps;  // Those that multiply.
  static constexpr int kThreads = 32 * (kWarps + kLoaderWarps);
  static constexpr int kStepPanels = Operand::kStepValues * (Operand::kFp8 ? 1 : 2) / kPanelBytes;
  static constexpr int kStagePanels = kTeams * kStepPanels;
  static constexpr int kStageValues = kTeams * Operand::kStepValues;
  static constexpr int kStageBytes = kTeams * Operand::kStepBytes;
  // Narrow panels are small enough to travel a stage at a time, which saves waits.
  static constexpr int kSlotPanels = Family::Widths::kMost <= 32 ? kStagePanels : 1;
  // For the second team's sums, or else for each warp's copy of the tokens' FP8 scales.
  static constexpr int kScratchBytes =
      (kTeams > 1 ? kTileRows : Operand::kFp8 ? kTeamWarps : 0) * Family::Widths::kMost * sizeof(float);
  static_assert(kTeams == 1 || kSlotPanels == kStagePanels);
};

// A warp that multiplies.
template <class Shape, class Engine>
class Multiplier {
  using Operand = Shape::Operand;
  using Family = Shape::Family;

 public:
  JAXGGML_FN Multiplier(const MatmulPass& pass, uint8_t* shared, Ring weights, Ring panels,
                        uint32_t warp)
      : pass_(pass),
        shared_(shared),
        weights_(weights),
        panels_(panels),
        team_(Shape::kTeams > 1 ? warp / kTeamWarps : 0),
        pair_(RowPair::of(pass.product, warp % kTeamWarps)) {}

  JAXGGML_FN void run(const Item& item) {
    const TileEpilogue<Operand, Engine::kTokens> epilogue(pass_, item, pair_, shared_ + pass_.scratch_offset);
    Engine engine;
    STAMP_(pass_, 2);
    if constexpr (Operand::kInPlace) {
      engine.turns = pass_.debug & 64;
      sum_in_place(item, engine);
    } else {
      sum(item, engine);
    }
    STAMP_(pass_, 4);
    if constexpr (Shape::kTeams > 1) add_teams(engine.sums);
    if (team_ == 0 && !(pass_.debug & 1)) epilogue.store(engine.sums);
    STAMP_(pass_, 5);
  }

 private:
  // Where a row lies in a slot, but for its misalignment, and a number with that of its start.
  struct RowCursor {
    uint32_t in_slot, start;
  };

  JAXGGML_FN RowCursor cursor(const Item& item, uint32_t row, uint32_t row_in_slot) const {
    return {row_in_slot * pass_.row_pitch + team_ * Operand::kStepBytes,
            (item.matrix * pass_.matrix_rows + item.first_row + row) * pass_.product.up.row_bytes};
  }

  JAXGGML_FN void sum(const Item& item, Engine& engine) {
    const bool aligned = pass_.product.up.row_bytes % 16 == 0;
    const RowCursor lower = cursor(item, pair_.lower, pair_.lower);
    const RowCursor upper = cursor(item, pair_.upper, pair_.upper_in_slot);
    uint32_t stage = ptx::uniform(item.first_stage);
    const uint32_t end = ptx::uniform(stage + item.stages);
    const uint32_t panel_bytes = pass_.tiles.size * kPanelBytes;
    const uint32_t quarter = threadIdx.x % 4;
    const auto step_at = [&](RowCursor row, int half) {
      const uint8_t* slot = shared_ + weights_.offset();
      const uint32_t misalignment = (row.start + stage * Shape::kStageBytes) % 16;
      return StepOfRow{slot + row.in_slot + misalignment, quarter, aligned,
                       reinterpret_cast<const uint32_t*>(shared_ + pass_.grid_offset),
                       tile_scales() + 2 * half};
    };
    constexpr bool kRoomy = Engine::kTokens <= (Family::kWarpgroups ? 192 : 32);
    uint32_t held = 0;  // The barrier that frees the panels which the engine may still be reading.
#pragma unroll 1
    do {
      const StepOfRow lower_step = step_at(lower, 0), upper_step = step_at(upper, 1);
      weights_.wait_until_full();
#ifdef STAGES
      STAMP_(pass_, 8 + (stage & 31));
#endif
      if (Shape::kSlotPanels > 1) panels_.wait_until_full();
      Operand lower_row(lower_step), upper_row(upper_step);

#pragma unroll
      for (int p = 0; p < Shape::kStepPanels; ++p) {
        PanelWeights weights;
        PanelScales scales{};
        if constexpr (Operand::kFp8) scales = {lower_step.tile_scales[p], upper_step.tile_scales[p]};
        lower_row.fill(p, kRoomy, weights.lower);
        upper_row.fill(p, kRoomy, weights.upper);
        const bool last = p + 1 == Shape::kStepPanels;
        if (p == Operand::last_panel_to_read(kRoomy)) free_weights();
        if (last) weights_.look_ahead();

        const int in_slot = p % Shape::kSlotPanels;
        if (Shape::kSlotPanels == 1) panels_.wait_until_full();
        const uint8_t* panel = shared_ + panels_.offset() +
                               (team_ * Shape::kStepPanels + in_slot) * panel_bytes;
        const uint32_t free = panels_.free();
        const bool ends_slot = last || Shape::kSlotPanels == 1;
        if (ends_slot) panels_.advance();
        if (ends_slot) panels_.look_ahead();

        engine.multiply(weights, panel, scales);
        if (Engine::kAsynchronous && in_slot == 0 && (p > 0 || held)) free_panels(held);
        if (ends_slot) {
          held = free;
          if (!Engine::kAsynchronous) free_panels(held);
        }
      }
    } while (++stage < end);
    engine.drain();
    if (Engine::kAsynchronous && held) free_panels(held);
  }

  JAXGGML_FN void sum_in_place(const Item& item, Engine& engine) {
    const uint32_t warpgroup_rows = ptx::uniform(threadIdx.x / 128) * 64 * kPanelBytes;
    uint32_t left = ptx::uniform(item.stages);
#pragma unroll 1
    do {
      weights_.wait_until_full();
      panels_.wait_until_full();
      const PanelScales scales{tile_scales()[0], tile_scales()[2]};
      engine.multiply(shared_ + weights_.offset() + warpgroup_rows, shared_ + panels_.offset(), scales, [&] {
        free_weights();
        free_panels(panels_.free());
        panels_.advance();
        weights_.look_ahead();
        panels_.look_ahead();
      });
    } while (--left > 0);
  }

  JAXGGML_FN const float* tile_scales() const {
    return reinterpret_cast<const float*>(shared_ + tile_scales_offset(pass_, weights_));
  }

  JAXGGML_FN void free_weights() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) ptx::arrive(weights_.free());
    weights_.advance();
  }

  JAXGGML_FN void free_panels(uint32_t barrier) const {
    const uint32_t lane = threadIdx.x % 32;
    if constexpr (Family::kWarpgroups) {
      if (lane < pass_.cluster) ptx::arrive_in_cluster(barrier, lane);
    } else {
      __syncwarp();
      if (lane == 0) ptx::arrive(barrier);
    }
  }

  // Leaves the total with the first team.
  template <int kCount>
  JAXGGML_FN void add_teams(float (&sums)[kCount]) const {
    static_assert(Shape::kTeams == 2);
    constexpr int kTeamThreads = 32 * kTeamWarps;
    float* others =
        reinterpret_cast<float*>(shared_ + pass_.scratch_offset) + threadIdx.x % kTeamThreads;
#pragma unroll
    for (int i = 0; i < kCount && team_ == 1; ++i) others[i * kTeamThreads] = sums[i];
    ptx::sync_first<2 * kTeamThreads>();
#pragma unroll
    for (int i = 0; i < kCount && team_ == 0; ++i) sums[i] += others[i * kTeamThreads];
    ptx::sync_first<2 * kTeamThreads>();
  }

  const MatmulPass& pass_;
  uint8_t* const shared_;
  Ring weights_, panels_;
  const uint32_t team_;
  const RowPair pair_;
};

template <class Shape>
JAXGGML_FN void run_matmul(const MatmulPass& pass, uint8_t* shared) {
  using Operand = Shape::Operand;
  constexpr int kMultiplierThreads = 32 * Shape::kWarps;
  const uint32_t warp = ptx::uniform(threadIdx.x / 32), base = ptx::shared_address(shared);
  const Ring weights(pass.weight_ring, base + pass.barriers_offset);
  const Ring panels(pass.panel_ring, base + pass.barriers_offset + Ring::kBarrierBytes);

  if (warp < Shape::kWarps) start_copying_grid<Operand>(shared + pass.grid_offset, kMultiplierThreads);
  STAMP(0);
  if (warp == Shape::kWarps && pass.box_copies) ptx::prefetch_tensor_map(&pass.boxes[0]);
  if (warp == Shape::kWarps + 1 && pass.box_copies) ptx::prefetch_tensor_map(&pass.boxes[1]);
  if (warp + 1 == Shape::kWarps + kLoaderWarps && ptx::elect_one()) {
    weights.init(weight_fillers<Shape>(pass), Shape::kWarps);
    panels.init(panel_fillers(pass), Shape::kWarps * pass.cluster);
    ptx::publish_barriers();
  }
  __syncthreads();
  if (pass.cluster > 1) ptx::sync_cluster();
  ptx::let_next_kernel_start();
  STAMP(1);

  if (warp >= Shape::kWarps) {
    if constexpr (Shape::Family::kWarpgroups) ptx::shrink_registers<40>();
    if (32 * (warp - Shape::kWarps) >= weight_loader_threads(pass)) {
      load_panels<Shape>(pass, panels, base);
    } else if (!Operand::kInPlace && !pass.box_copies) {
      load_weight_chunks<Shape>(pass, weights, base, threadIdx.x - kMultiplierThreads);
    } else if (warp == Shape::kWarps) {
      load_weight_boxes<Shape>(pass, weights, base);
    }
    ptx::commit_copies();
    ptx::wait_for_copies<0>();
  } else {
    if constexpr (Shape::Family::kWarpgroups) ptx::grow_registers<232>();
    if constexpr (Operand::kGridBytes > 0) {
      ptx::wait_for_copies<0>();
      ptx::sync_first<kMultiplierThreads>();
    }
    if (Operand::kInPlace && (pass.debug & 64) && warp >= 4) asm volatile("bar.arrive 2, 256;");
    // Two warps to a scheduler are too few to hide a branch, so each width has loops of its own.
    Shape::Family::Widths::choose(pass.tiles.size, [&](auto width) JAXGGML_INLINE {
      using Engine = Shape::Family::template Engine<width>;
      Multiplier<Shape, Engine> multiplier(pass, shared, weights, panels, warp);
      for_each_item(pass, [&](const Item& item) JAXGGML_INLINE { multiplier.run(item); });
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
    __trap();
  }
}

template <class Operand, class Family, int kTeams = 1>
MatmulKernel matmul_kernel() {
  using Shape = MatmulShape<Operand, Family, kTeams>;
  return {.function = reinterpret_cast<const void*>(matmul_pass<Shape>),
          .most_tokens = Family::Widths::kMost,
          .teams = kTeams,
          .stage_values = Shape::kStageValues,
          .stage_bytes = Shape::kStageBytes,
          .stage_panels = Shape::kStagePanels,
          .slot_panels = Shape::kSlotPanels,
          .share_values = Operand::kShareValues,
          .grid_bytes = Operand::kGridBytes,
          .scratch_bytes = Shape::kScratchBytes,
          .in_place = Operand::kInPlace,
          .interleaved = Family::kWarpgroups && !Operand::kInPlace};
}

// With few tokens, a second team hides the latencies of decoding. It doubles the size of a stage,
// so only compact formats get it, and only on cards with much shared memory.
template <class Operand>
MatmulKernels matmul_kernels() {
  constexpr int kTeams = Operand::kStepBytes <= 210 ? 2 : 1;
  return {.mma = {matmul_kernel<Operand, Mma<true, false>>(), matmul_kernel<Operand, Mma<false, false>>()},
          .wgmma = {matmul_kernel<Operand, Mma<true, false>, kTeams>(), matmul_kernel<Operand, Wgmma<false, false>>()}};
}

}  // namespace jaxggml::cuda
