// The matmul kernel. Loader warps stream the weights, still in their blocks, and the panels into
// two rings. The other warps decode 16 rows each into registers, which the tensor cores multiply.
//
// `Operand` decodes (operands.cuh), and `Engine` multiplies (mma.cuh or wgmma.cuh).
#pragma once

#include "cuda/matmul/epilogue.cuh"
#include "cuda/matmul/loaders.cuh"
#include "cuda/matmul/mma.cuh"
#include "cuda/matmul/wgmma.cuh"

namespace jaxggml::cuda {

template <class OperandType, class EngineType, int kTeamCount>
struct MatmulShape {
  using Operand = OperandType;
  using Engine = EngineType;
  static constexpr int kTeams = kTeamCount;
  static constexpr int kWarps = kTeams * kTeamWarps;  // Those that multiply.
  static constexpr int kThreads = 32 * (kWarps + kLoaderWarps);
  static constexpr int kStepPanels = Operand::kStepValues * (Operand::kFp8 ? 1 : 2) / kPanelBytes;
  static constexpr int kStagePanels = kTeams * kStepPanels;
  static constexpr int kStageBytes = kTeams * Operand::kStepBytes;
  // Narrow panels are small enough to travel a stage at a time, which saves waits.
  static constexpr int kSlotPanels = Engine::kTokens <= 32 ? kStagePanels : 1;
  static_assert(kTeams == 1 || kSlotPanels == kStagePanels);
};

// Where one of a thread's rows lies in a slot, and its tile scales.
template <class Shape>
class RowCursor {
  using Operand = Shape::Operand;

 public:
  JAXGGML_FN RowCursor(const MatmulPass& pass, const Item& item, const Stack& stack, uint32_t row,
                       uint32_t row_in_slot, uint32_t team)
      : last_tile_(stack.scale.columns - 1),
        in_slot_(row_in_slot * pass.row_pitch + team * Operand::kStepBytes),
        first_byte_((item.matrix * stack.rows + row) * stack.row_bytes) {
    if constexpr (Operand::kHasTileScales) {
      tiles_ = stack.scale.tiles_of_row(item.matrix, min(row, stack.rows - 1));
    }
  }

  JAXGGML_FN uint32_t offset(uint32_t stage) const {
    return in_slot_ + (first_byte_ + stage * Shape::kStageBytes) % 16;
  }

  JAXGGML_FN float2 tile_scales(uint32_t step) const {
    if (!tiles_) return {1, 1};
    return {__ldg(tiles_ + min(2 * step, last_tile_)), __ldg(tiles_ + min(2 * step + 1, last_tile_))};
  }

 private:
  const float* tiles_ = nullptr;
  const uint32_t last_tile_;
  const uint32_t in_slot_;
  const uint32_t first_byte_;  // Only its alignment matters, so it may wrap.
};

// A warp that multiplies.
template <class Shape>
class Multiplier {
  using Operand = Shape::Operand;
  using Engine = Shape::Engine;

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
    const TileEpilogue<Operand::kFp8> epilogue(pass_, item, pair_);
    Engine engine;
    sum(item, engine);
    if constexpr (Shape::kTeams > 1) add_teams(engine.sums);
    if (team_ == 0 && !(pass_.debug & 1)) epilogue.store(engine.sums);
  }

 private:
  JAXGGML_FN void sum(const Item& item, Engine& engine) {
    const RowCursor<Shape> lower(pass_, item, pair_.lower_stack, item.first_row + pair_.lower,
                                 pair_.lower, team_);
    const RowCursor<Shape> upper(pass_, item, pair_.upper_stack, item.first_row + pair_.upper,
                                 pair_.upper_in_slot, team_);
    const uint32_t panel_bytes = pass_.tiles.size * kPanelBytes;
    const uint32_t tokens = ptx::uniform(item.tokens);
    uint32_t stage = ptx::uniform(item.first_stage), held = 0;
    const uint32_t end = ptx::uniform(stage + item.stages);
#pragma unroll 1
    do {
      const float2 lower_scales = lower.tile_scales(stage * Shape::kTeams + team_);
      const float2 upper_scales = upper.tile_scales(stage * Shape::kTeams + team_);
      weights_.wait_until_full();
      const Operand lower_row(step_at(lower.offset(stage), lower_scales));
      const Operand upper_row(step_at(upper.offset(stage), upper_scales));
      if (Operand::kReadsAtOnce) free_weights();

#pragma unroll
      for (int p = 0; p < Shape::kStepPanels; ++p) {
        PanelWeights weights{.lower_scale = p ? lower_scales.y : lower_scales.x,
                             .upper_scale = p ? upper_scales.y : upper_scales.x};
        lower_row.fill(p, weights.lower);
        upper_row.fill(p, weights.upper);
        if (!Operand::kReadsAtOnce && p + 1 == Shape::kStepPanels) free_weights();

        const int in_slot = p % Shape::kSlotPanels;
        if (in_slot == 0) panels_.wait_until_full();
        const uint32_t slot = ptx::shared_address(shared_) + panels_.offset();
        engine.multiply(weights, slot + (team_ * Shape::kStepPanels + in_slot) * panel_bytes, tokens);
        if (Engine::kAsynchronous && in_slot == 0 && (p > 0 || held)) free_panels(held);
        if (in_slot + 1 == Shape::kSlotPanels || p + 1 == Shape::kStepPanels) {
          held = panels_.free();
          if (!Engine::kAsynchronous) free_panels(held);
          panels_.advance();
        }
      }
    } while (++stage < end);
    engine.drain();
    if (Engine::kAsynchronous) free_panels(held);
  }

  JAXGGML_FN StepOfRow step_at(uint32_t offset, float2 tile_scales) const {
    return {shared_ + weights_.offset() + offset, threadIdx.x % 4,
            pass_.product.up.row_bytes % 16 == 0,
            reinterpret_cast<const uint32_t*>(shared_ + pass_.grid_offset), tile_scales};
  }

  JAXGGML_FN void free_weights() {
    __syncwarp();
    if (threadIdx.x % 32 == 0) ptx::arrive(weights_.free());
    weights_.advance();
  }

  JAXGGML_FN void free_panels(uint32_t barrier) const {
    const uint32_t lane = threadIdx.x % 32;
    if constexpr (Engine::kTradesRegisters) {
      if (lane < pass_.cluster) ptx::arrive_in_cluster(barrier, lane);
    } else {
      __syncwarp();
      if (lane == 0) ptx::arrive(barrier);
    }
  }

  // Leaves the total with the first team.
  JAXGGML_FN void add_teams(float (&sums)[16]) const {
    static_assert(Shape::kTeams == 2);
    constexpr int kTeamThreads = 32 * kTeamWarps;
    float* others =
        reinterpret_cast<float*>(shared_ + pass_.team_sums_offset) + threadIdx.x % kTeamThreads;
#pragma unroll
    for (int i = 0; i < 16 && team_ == 1; ++i) others[i * kTeamThreads] = sums[i];
    ptx::sync_first<2 * kTeamThreads>();
#pragma unroll
    for (int i = 0; i < 16 && team_ == 0; ++i) sums[i] += others[i * kTeamThreads];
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

  if constexpr (Operand::kGridBytes > 0) {
    for (int i = 16 * threadIdx.x; i < Operand::kGridBytes && warp < Shape::kWarps;
         i += 16 * kMultiplierThreads) {
      ptx::copy_16(base + pass.grid_offset + i, Operand::Format::grid() + i / 4);
    }
    ptx::commit_copies();
  }
  if (warp == Shape::kWarps) {
    weights.init(weight_fillers(pass), Shape::kWarps);
    panels.init(panel_fillers(pass), Shape::kWarps * pass.cluster);
    ptx::publish_barriers();
  }
  __syncthreads();
  if (pass.cluster > 1) ptx::sync_cluster();
  ptx::let_next_kernel_start();

  constexpr int kLoaderRegisters = Shape::kTeams == 1 ? 40 : 32;
  constexpr int kMultiplierRegisters = Shape::kTeams == 1 ? 232 : 112;
  if (warp >= Shape::kWarps) {
    if constexpr (Shape::Engine::kTradesRegisters) ptx::shrink_registers<kLoaderRegisters>();
    if (warp + 1 == Shape::kWarps + kLoaderWarps) {
      load_panels<Shape::kStagePanels, Shape::kSlotPanels>(pass, panels, base);
    } else if (pass.weight_copies == WeightCopies::kByThreads) {
      load_weight_chunks<Shape::kStageBytes>(pass, weights, base, threadIdx.x - kMultiplierThreads);
    } else if (warp == Shape::kWarps) {
      load_weight_boxes<Shape::kStageBytes>(pass, weights, base);
    }
  } else {
    if constexpr (Shape::Engine::kTradesRegisters) ptx::grow_registers<kMultiplierRegisters>();
    if constexpr (Operand::kGridBytes > 0) {
      ptx::wait_for_copies<0>();
      ptx::sync_first<kMultiplierThreads>();
    }
    Multiplier<Shape> multiplier(pass, shared, weights, panels, warp);
    for_each_item(pass, [&](const Item& item) { multiplier.run(item); });
  }
}

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    matmul_pass(const __grid_constant__ MatmulPass pass) {
  extern __shared__ __align__(1024) uint8_t matmul_shared[];
  if constexpr (Shape::Engine::kAvailable) {
    run_matmul<Shape>(pass, matmul_shared);
  } else {
    __trap();
  }
}

template <class Operand, class Engine, int kTeams = 1>
MatmulKernel matmul_kernel() {
  using Shape = MatmulShape<Operand, Engine, kTeams>;
  return {.function = reinterpret_cast<const void*>(matmul_pass<Shape>),
          .most_tokens = Engine::kTokens,
          .token_multiple = Engine::kTokenMultiple,
          .teams = kTeams,
          .stage_values = kTeams * Operand::kStepValues,
          .stage_bytes = Shape::kStageBytes,
          .stage_panels = Shape::kStagePanels,
          .slot_panels = Shape::kSlotPanels,
          .share_values = Operand::kShareValues,
          .grid_bytes = Operand::kGridBytes};
}

// With few tokens, a second team hides the latencies of decoding. It doubles the size of a stage,
// so only compact formats get it, and they need it most.
template <class Operand>
MatmulKernels matmul_kernels() {
  constexpr bool kFp8 = Operand::kFp8;
  constexpr int kTeams = Operand::kStepBytes <= 210 ? 2 : 1;
  return {.mma = {matmul_kernel<Operand, Mma<32, kFp8>>(), matmul_kernel<Operand, Mma<128, kFp8>>()},
          .wgmma = {matmul_kernel<Operand, Wgmma<32, kFp8>, kTeams>(),
                    matmul_kernel<Operand, Wgmma<256, kFp8>>()}};
}

}  // namespace jaxggml::cuda
