// Turns one step of one row into the registers that the tensor cores take.
//
// A matrix instruction spreads each row over four threads, two values here and two there. But a sum
// may take its columns in any order, so each thread decodes consecutive ones, its fragment, and the
// panels put the activations in the matching order. A thread gives 8 words for each panel.
#pragma once

#include "cuda/matmul/bfloat_run.cuh"
#include "cuda/matmul/engine.cuh"
#include "cuda/matmul/panels.cuh"

namespace jaxggml::cuda {

struct StepOfRow {
  const uint8_t* slot;  // In shared memory.
  uint32_t place;
  uint32_t quarter;  // Which of the row's four threads this is.
  bool aligned;      // Whether every row starts at a multiple of 16 bytes.
  const uint32_t* grid;
  const float* tile_scales;  // Of the step's first and second 128 columns.
};

// Blocks as bfloat16. A fragment is two runs, which often have bytes or scales in common.
template <Blocked F>
class BlockOperand {
 public:
  using Format = F;
  static constexpr bool kFp8 = false;
  static constexpr bool kInPlace = false;
  static constexpr bool kHasTileScales = false;
  static constexpr int kFragmentValues = 2 * kRunValues;
  static constexpr int kStepValues = 4 * kFragmentValues;
  static constexpr int kStepBytes = kStepValues / F::kValues * F::kBytes;
  static constexpr int kGridBytes = F::kGridBytes;
  static constexpr float kUnit = BfloatRun<F>::kUnit;  // What the sums count in.

  // With registers to spare, both runs are decoded at once, which saves what they have in common.
  static constexpr int last_panel_to_read(bool roomy) { return roomy ? 0 : 2; }

  JAXGGML_FN explicit BlockOperand(const StepOfRow& step) : step_(step) {}

  JAXGGML_FN void fill(int panel, bool roomy, uint32_t (&words)[8], bool clamp = false) {
    if (panel == 0) decode(0);
    if (panel == last_panel_to_read(roomy)) decode(1);
    runs_[panel / 2].fill(panel % 2, words, clamp);
  }

  JAXGGML_FN float excess(int panel) const
    requires(!F::kSmallScales)
  {
    return runs_[panel / 2].excess(panel % 2);
  }

 private:
  JAXGGML_FN void decode(int i) {
    const uint32_t first = 2 * step_.quarter;
    const uint32_t place = step_.place + (first / F::kRuns + i / F::kRuns) * F::kBytes;
    using Bytes = SharedBytes<F::kBytes>;
    const Block<Bytes> block{
        // Large blocks have too many ranges to keep all their addresses in registers.
        F::kRuns == 1 ? Bytes(step_.slot, place) : Bytes(step_.slot + place), step_.grid};
    runs_[i] = {block, int(first % F::kRuns | i % F::kRuns)};
  }

  const StepOfRow step_;
  BfloatRun<F> runs_[2];
};

// Formats of single floats. A step has two fragments for each thread, each of 32 bytes or more.
template <int kValueBytes>
class SingleValues {
 public:
  static constexpr bool kInPlace = false;
  static constexpr bool kHasTileScales = kValueBytes == 1;
  static constexpr int kFragmentValues = kValueBytes == 1 ? 32 : 16;
  static constexpr int kStepValues = 2 * 4 * kFragmentValues;
  static constexpr int kStepBytes = kStepValues * kValueBytes;
  static constexpr int kGridBytes = 0;
  static constexpr float kUnit = 1;

  JAXGGML_FN explicit SingleValues(const StepOfRow& step) : step_(step) {}

 protected:
  // Reads the i-th kWords of the thread's part of the step.
  template <int kWords>
  JAXGGML_FN void read(int i, uint32_t (&words)[kWords]) const {
    constexpr int kFragmentWords = kFragmentValues * kValueBytes / 4;
    const uint32_t place = step_.place +
                           (i * kWords / kFragmentWords * 4 + step_.quarter) * 4 * kFragmentWords +
                           i * kWords % kFragmentWords * 4;
    if (step_.aligned) {
      read_shared<16, kWords>(step_.slot, place, words);
    } else {
      read_shared<1, kWords>(step_.slot, place, words);
    }
  }

  const StepOfRow step_;
};

// Single floats as bfloat16.
template <class F>
struct FloatOperand : SingleValues<F::kBytes> {
  using Base = SingleValues<F::kBytes>;
  using Base::Base;
  static constexpr bool kFp8 = false;

  static constexpr int last_panel_to_read(bool) { return F::kBytes == 1 ? 3 : 1; }

  JAXGGML_FN void fill(int panel, bool, uint32_t (&words)[8]) const {
    constexpr int kPerWord = 4 / F::kBytes;
    uint32_t stored[16 / kPerWord];
    this->read(panel, stored);
    const float scale = Base::kHasTileScales ? this->step_.tile_scales[panel / 2] : 1;
    const auto value = [&](int i) { return F::value(stored[i / kPerWord], i % kPerWord); };
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      words[i] = bfloat_pair(value(2 * i), value(2 * i + 1));
      if (Base::kHasTileScales) words[i] = PairScaler(scale)(words[i]);
    }
  }
};

// FP8 as it is.
struct Fp8Operand : SingleValues<1> {
  using SingleValues::SingleValues;
  static constexpr bool kFp8 = true;

  static constexpr int last_panel_to_read(bool) { return 1; }

  JAXGGML_FN void fill(int panel, bool, uint32_t (&words)[8]) const { read(panel, words); }
};

template <class Operand>
concept HasLargeScales = requires(Operand operand) { operand.excess(0); };

// Decodes one panel of a thread's two rows. Without kLargeScales, any such scale makes its values
// infinite or NaN.
template <bool kLargeScales, class Operand>
JAXGGML_FN PanelWeights decode_panel(Operand& lower, Operand& upper, int panel, bool roomy) {
  PanelWeights weights;
  if constexpr (!kLargeScales) {
    lower.fill(panel, roomy, weights.lower);
    upper.fill(panel, roomy, weights.upper);
  } else {
    lower.fill(panel, roomy, weights.lower, /*clamp=*/true);
    upper.fill(panel, roomy, weights.upper, /*clamp=*/true);
    if (__any_sync(~0u, fmaxf(lower.excess(panel), upper.excess(panel)) > 1)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        weights.lower[i] = PairScaler(fmaxf(lower.excess(panel), 1))(weights.lower[i]);
        weights.upper[i] = PairScaler(fmaxf(upper.excess(panel), 1))(weights.upper[i]);
      }
    }
  }
  return weights;
}

// FP8 that stays in shared memory, in the layout of a panel, for `wgmma` to read.
struct Fp8InPlace {
  static constexpr bool kFp8 = true;
  static constexpr bool kInPlace = true;
  static constexpr bool kHasTileScales = true;
  static constexpr int kFragmentValues = 32;
  static constexpr int kStepValues = kPanelBytes;
  static constexpr int kStepBytes = kPanelBytes;
  static constexpr int kGridBytes = 0;
  static constexpr float kUnit = 1;
};

}  // namespace jaxggml::cuda
