// Loads a span, the part of a row that one thread decodes, from shared memory into registers.
#pragma once

#include "cuda/ptx.cuh"
#include "formats/format.h"

namespace jaxggml::cuda {

// The spans of one row that one lane takes: `first`, `first + step` and so on, up to `columns`.
struct LaneSpans {
  const uint8_t* row;
  uint32_t columns;
  uint32_t first;
  uint32_t step;
};

template <Blocked F>
class Span {
 public:
  // Neighbouring lanes read neighbouring spans. At two small blocks each, their stride is mostly an
  // odd number of words, which avoids bank conflicts.
  static constexpr int kBlocks = F::kValues == kRunValues ? 2 : 1;
  static constexpr int kRuns = kBlocks * F::kRuns;
  static constexpr int kValues = kBlocks * F::kValues;
  static constexpr int kBytes = kBlocks * F::kBytes;

  // May read up to 7 bytes past the span.
  JAXGGML_FN explicit Span(const uint8_t* bytes) { read_shared<F::kBytes, kWords>(bytes, words_); }

  JAXGGML_FN Run run(int i, const uint32_t* grid) const {
    return F::decode(
        Block<RegisterBytes<const uint32_t*>>{{words_, i / F::kRuns * F::kBytes}, grid},
        i % F::kRuns);
  }

  // A row with an odd number of blocks ends in half a span, and what follows it may be anything.
  JAXGGML_FN static bool in_row(int span, int run, int columns) {
    return run < F::kRuns || (span + 1) * kValues <= columns;
  }

 private:
  static constexpr int kWords = ceil_div(kBytes, 4);

  uint32_t words_[kWords];
};

// Value `i` of a run, exactly as ggml decodes it.
template <Blocked F>
JAXGGML_FN float value_of(const Run& run, int i) {
  // Placed in the low byte of 2^23, a byte is a float without a slow conversion.
  constexpr uint32_t kLift = F::kSigned ? 128 : 0;
  const uint32_t word = run.codes.words[i / 4] ^ kLift * 0x01010101;
  const float code =
      bits_as<float>(permute(word, 0x4B000000, 0x7440 + i % 4)) - (0x1p23f + kLift + F::kZero);
  const float value = run.scale[i / F::kGroup] * code;
  return F::kHasMin ? value - run.min[i / F::kGroup] : value;
}

}  // namespace jaxggml::cuda
