// Blocks that one thread has loaded from shared memory into registers, and their values as floats.
#pragma once

#include <numeric>

#include "cuda/format_sizes.h"
#include "formats/format.h"

namespace jaxggml::cuda {

// kCount blocks. Words that no run uses are not read.
template <Blocked F, int kCount>
class LoadedBlocks {
 public:
  static constexpr int kBytes = kCount * F::kBytes;

  // Whether every kCount blocks of such rows can take wider loads than one block can.
  JAXGGML_FN static bool are_aligned(uint32_t row_bytes) {
    return row_bytes % std::gcd(kBytes, 16) == 0;
  }

  // May read up to 7 bytes past the blocks.
  JAXGGML_FN LoadedBlocks(const uint8_t* bytes, Grid grid, bool aligned = false) : grid_(grid) {
    if (kCount > 1 && aligned) {
      read_shared<kBytes, kWords>(bytes, words_);
    } else {
      read_shared<F::kBytes, kWords>(bytes, words_);
    }
  }

  // The block that has run `i`, which must be known at compile time.
  JAXGGML_FN auto block_of(int i) const {
    return Block<RegisterBytes<const uint32_t*>>{{words_, i / F::kRuns * F::kBytes}, grid_};
  }

  JAXGGML_FN Run run(int i) const { return F::decode(block_of(i), i % F::kRuns); }

 private:
  static constexpr int kWords = ceil_div(kBytes, 4);

  Grid grid_;
  uint32_t words_[kWords];
};

template <Blocked F>
inline constexpr int kSpanParts = kSpanValues / F::kValues * F::kBytes > kMostLoadedBytes ? 2 : 1;

template <Blocked F>
using SpanPart = LoadedBlocks<F, kSpanValues / F::kValues / kSpanParts<F>>;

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
