// A consumer warp of the tiled kernel. It multiplies 16 rows of each item by all the item's tokens.
#pragma once

#include "cuda/matmul/epilogue.cuh"

namespace jaxggml::cuda {

template <class Shape>
class Multiplier {
  using Operand = Shape::Operand;
  static constexpr int kMostTokens = Shape::Family::Widths::kMost;

 public:
  JAXGGML_FN Multiplier(const MatmulPass& pass, uint8_t* shared, Ring weights, Ring panels,
                        uint32_t warp)
      : pass_(pass),
        shared_(shared),
        weights_(weights),
        panels_(panels),
        thread_group_(Shape::kThreadGroups > 1 ? warp / kThreadGroupWarps : 0),
        pair_(RowPair::of(pass.product, warp % kThreadGroupWarps)) {}

  template <class Engine>
  JAXGGML_FN void run(const Item& item) {
    auto* const notes = reinterpret_cast<uint32_t*>(shared_ + pass_.shared.scratch);
    const TileEpilogue<Operand, Engine::kTokens> epilogue(
        pass_, item, pair_, notes + threadIdx.x / 32 * kMostTokens, thread_group_ == 0);
    Engine engine;
    if constexpr (Operand::kInPlace) {
      sum_in_place(item, engine);
    } else {
      sum_from_registers(item, engine);
    }
    if constexpr (Shape::kThreadGroups > 1) add_thread_groups(engine.sums);
    if (thread_group_ == 0) epilogue.store(engine.sums);
  }

 private:
  struct RowCursor {
    uint32_t in_slot;     // But for the row's misalignment.
    uint32_t first_byte;  // In the stack. Only its alignment matters, so it may wrap.
  };

  JAXGGML_FN RowCursor cursor(const Item& item, uint32_t row, uint32_t row_in_slot) const {
    const Stack& up = pass_.product.up;
    return {row_in_slot * pass_.shared.row_pitch + thread_group_ * Operand::kStepBytes,
            (item.matrix * up.pitch_rows + item.first_row + row) * up.row_bytes};
  }

  JAXGGML_FN StepOfRow step_of(RowCursor row, uint32_t stage, const float* tile_scales) const {
    const uint32_t misalignment = (row.first_byte + stage * Shape::kStageBytes) % 16;
    return {shared_ + weights_.offset(),
            row.in_slot + misalignment,
            threadIdx.x % 4,
            pass_.product.up.row_bytes % 16 == 0,
            reinterpret_cast<const uint32_t*>(shared_ + pass_.shared.grid),
            tile_scales};
  }

  template <class Engine>
  JAXGGML_FN void sum_from_registers(const Item& item, Engine& engine) {
    constexpr bool kSlotPerPanel = Shape::kSlotPanels == 1;
    const RowCursor lower_row = cursor(item, pair_.lower, pair_.lower);
    const RowCursor upper_row = cursor(item, pair_.upper, pair_.upper_in_slot);
    const uint32_t panel_bytes = item.tokens * kPanelBytes;
    uint32_t stage = ptx::uniform(item.first_stage);
    const uint32_t end = ptx::uniform(stage + item.stages);
    uint32_t held = 0;  // The barrier that frees the panel which the engine is still reading.
#pragma unroll 1
    do {
      // With both waits up here, a narrow step has no branch, and the compiler can overlap the
      // shifts of one row with the multiplications of the other.
      weights_.wait_until_full();
      if (!kSlotPerPanel) panels_.wait_until_full();
      const float* scales = tile_scales();
      Operand lower(step_of(lower_row, stage, scales)),
          upper(step_of(upper_row, stage, scales + 2));

#pragma unroll
      for (int p = 0; p < Shape::kStepPanels; ++p) {
        const bool last = p + 1 == Shape::kStepPanels, ends_slot = last || kSlotPerPanel;
        const PanelScales panel_scales =
            Operand::kFp8 ? PanelScales{scales[p], scales[2 + p]} : PanelScales{};
        PanelWeights weights =
            decode_panel<HasLargeScales<Operand>>(lower, upper, p, Engine::kRoomy);
        if (p == Operand::last_panel_to_read(Engine::kRoomy)) free_weights();

        if (kSlotPerPanel) panels_.wait_until_full();
        const uint32_t in_slot = kSlotPerPanel ? 0 : thread_group_ * Shape::kStepPanels + p;
        const uint8_t* panel = shared_ + panels_.offset() + in_slot * panel_bytes;
        const uint32_t free = panels_.free();
        if (ends_slot) panels_.advance();
        // With two slots, the next panel would be waiting for the slot that this warp holds.
        const bool coming = pass_.shared.panels.slots > 2 && (!last || stage + 1 < end);
        if (kSlotPerPanel && coming) panels_.look_ahead();

        engine.multiply(weights, panel, panel_scales);
        if constexpr (Engine::kAsynchronous) {
          static_assert(kSlotPerPanel);
          if (p > 0 || held) free_panels(held);
          held = free;
        } else if (ends_slot) {
          free_panels(free);
        }
      }
    } while (++stage < end);
    if constexpr (Engine::kAsynchronous) engine.drain(), free_panels(held);
  }

  JAXGGML_FN void sum_in_place(const Item& item, auto& engine) {
    const uint32_t own_rows = ptx::uniform(threadIdx.x / 128) * kTileRows / 2 * kPanelBytes;
    uint32_t left = ptx::uniform(item.stages);
    const auto free_both = [&] {
      free_weights();
      free_panels(panels_.free());
      panels_.advance();
      if (left > 1) weights_.look_ahead(), panels_.look_ahead();
    };
#pragma unroll 1
    do {
      weights_.wait_until_full();
      panels_.wait_until_full();
      engine.multiply(shared_ + weights_.offset() + own_rows, shared_ + panels_.offset(),
                      {tile_scales()[0], tile_scales()[2]}, free_both);
    } while (--left > 0);
  }

  JAXGGML_FN const float* tile_scales() const {
    return reinterpret_cast<const float*>(shared_ + tile_scales_offset(pass_, weights_));
  }

  JAXGGML_FN void free_weights() {
    ptx::arrive(weights_.free());
    weights_.advance();
  }

  // `wgmma` reads for a whole warp. Each thread block of a cluster fills half of the other's slot,
  // so it must hear from both.
  JAXGGML_FN void free_panels(uint32_t barrier) const {
    const uint32_t lane = threadIdx.x % 32;
    if constexpr (Shape::Family::kWarpgroups) {
      if (lane < pass_.cluster) ptx::arrive_in_cluster(barrier, lane);
    } else {
      ptx::arrive(barrier);
    }
  }

  // Leaves the total with the first thread group.
  template <int kCount>
  JAXGGML_FN void add_thread_groups(float (&sums)[kCount]) const {
    static_assert(Shape::kThreadGroups == 2);
    constexpr int kThreadGroupSize = 32 * kThreadGroupWarps;
    float* others = reinterpret_cast<float*>(shared_ + pass_.shared.scratch) +
                    kThreadGroupWarps * kMostTokens + threadIdx.x % kThreadGroupSize;
#pragma unroll
    for (int i = 0; i < kCount && thread_group_ == 1; ++i) others[i * kThreadGroupSize] = sums[i];
    ptx::sync_first<2 * kThreadGroupSize>();
#pragma unroll
    for (int i = 0; i < kCount && thread_group_ == 0; ++i) sums[i] += others[i * kThreadGroupSize];
    ptx::sync_first<2 * kThreadGroupSize>();
  }

  const MatmulPass& pass_;
  uint8_t* const shared_;
  Ring weights_, panels_;
  const uint32_t thread_group_;
  const RowPair pair_;
};

}  // namespace jaxggml::cuda
