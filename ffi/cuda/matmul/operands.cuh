// Turns one step of one row into the registers that the tensor cores take.
//
// A matrix instruction spreads each row over four threads, two values here and two there. But a
// sum may take its columns in any order, so each thread decodes consecutive ones, its share, and
// the panels put the activations in the matching order. A thread gives 8 words for each panel.
#pragma once

#include "core/problems.h"
#include "formats/format.h"

namespace jaxggml::cuda {

struct StepOfRow {
  const uint8_t* bytes;  // In shared memory.
  uint32_t quarter;      // Which of the row's four threads this is.
  bool aligned;          // Whether every row starts at a multiple of 16 bytes.
  const uint32_t* grid;
  float2 tile_scales;  // Of the step's first and second 128 columns.
};

JAXGGML_FN uint32_t bfloat_pair(float low, float high) {
  return bits_as<uint32_t>(__floats2bfloat162_rn(low, high));
}

JAXGGML_FN uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Blocks as bfloat16, which has float32's range. A share is two runs, which often have bytes or
// scales in common.
template <Blocked F>
class BlockOperand {
 public:
  using Format = F;
  static constexpr bool kFp8 = false;
  static constexpr bool kHasTileScales = false;
  static constexpr bool kReadsAtOnce = true;  // Whether `fill` has no need of shared memory.
  static constexpr int kShareValues = 2 * kRunValues;
  static constexpr int kStepValues = 4 * kShareValues;
  static constexpr int kStepBytes = kStepValues / F::kValues * F::kBytes;
  static constexpr int kGridBytes = F::kGridBytes;

  JAXGGML_FN explicit BlockOperand(const StepOfRow& step) {
    const uint32_t first = 2 * step.quarter;
    const uint8_t* blocks = step.bytes + first / F::kRuns * F::kBytes;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Block<SharedBytes<F::kBytes>> block{{{blocks + i / F::kRuns * F::kBytes}}, step.grid};
      runs_[i] = F::decode(block, first % F::kRuns | i % F::kRuns);
    }
  }

  // Any byte, read as a bfloat16, is itself times 2^-133. So one exact multiply-add makes a code
  // (code − zero) / 64, and a second applies the scale and the min.
  JAXGGML_FN void fill(int panel, uint32_t (&words)[8]) const {
    constexpr int kLift = F::kSigned ? 128 : 0;
    constexpr float kOffset = -(kLift + F::kZero) / 64.0f;
    const Run& run = runs_[panel / 2];
    const int group = panel % 2 * 16 / F::kGroup;
    const float scale = 64 * run.scale[group], min = F::kHasMin ? -run.min[group] : -0.0f;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t four = run.codes.words[panel % 2 * 4 + i / 2] ^ kLift * 0x01010101u;
      const uint32_t bytes = permute(four, 0, i % 2 ? 0x4342 : 0x4140);
      const uint32_t codes = fma_pairs(bytes, twice(0x1p127f), twice(kOffset));
      words[i] = fma_pairs(codes, twice(scale), twice(min));
    }
  }

 private:
  JAXGGML_FN static uint32_t twice(float x) { return bfloat_pair(x, x); }

  Run runs_[2];
};

// Single values. A step has two shares for each thread, each of 32 bytes or more.
template <int kValueBytes>
class SingleValues {
 public:
  static constexpr bool kHasTileScales = kValueBytes == 1;
  static constexpr bool kReadsAtOnce = false;
  static constexpr int kShareValues = kValueBytes == 1 ? 32 : 16;
  static constexpr int kStepValues = 2 * 4 * kShareValues;
  static constexpr int kStepBytes = kStepValues * kValueBytes;
  static constexpr int kGridBytes = 0;

  JAXGGML_FN explicit SingleValues(const StepOfRow& step) : step_(step) {}

 protected:
  // Reads the i-th kWords of the thread's part of the step.
  template <int kWords>
  JAXGGML_FN void read(int i, uint32_t (&words)[kWords]) const {
    constexpr int kShareWords = kShareValues * kValueBytes / 4;
    const uint8_t* bytes = step_.bytes + (i * kWords / kShareWords * 4 + step_.quarter) * 4 * kShareWords +
                           i * kWords % kShareWords * 4;
    if (step_.aligned) {
      read_shared<16, kWords>(bytes, words);
    } else {
      read_shared<1, kWords>(bytes, words);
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

  JAXGGML_FN void fill(int panel, uint32_t (&words)[8]) const {
    constexpr int kPerWord = 4 / F::kBytes;
    uint32_t stored[16 / kPerWord];
    this->read(panel, stored);
    const float2 scales = this->step_.tile_scales;
    const float scale = !Base::kHasTileScales ? 1 : panel < 2 ? scales.x : scales.y;
    const auto value = [&](int i) { return scale * F::value(stored[i / kPerWord], i % kPerWord); };
#pragma unroll
    for (int i = 0; i < 8; ++i) words[i] = bfloat_pair(value(2 * i), value(2 * i + 1));
  }
};

// FP8 as it is. A panel is as wide as a scale's tile, so the scale multiplies the panel's sums.
struct Fp8Operand : SingleValues<1> {
  using SingleValues::SingleValues;
  static constexpr bool kFp8 = true;

  JAXGGML_FN void fill(int panel, uint32_t (&words)[8]) const { read(panel, words); }
};

}  // namespace jaxggml::cuda
