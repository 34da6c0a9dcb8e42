// Turns rows of a cache, in shared memory, into plain floats there. No other part of attention
// knows the formats, so any pair of them runs the same kernel.
#pragma once

#include <cuda_fp8.h>

#include "cuda/attention/pass.h"
#include "cuda/floats.cuh"
#include "cuda/loaded_blocks.cuh"
#include "cuda/registers.cuh"
#include "cuda/shared.cuh"
#include "formats/list.h"

namespace jaxggml::cuda {

// 16 bytes of `value(first)`, `value(first + 1)` and so on.
template <class Out>
JAXGGML_FN uint4 chunk_from(auto value, int first) {
  const auto word = [&](int i) {
    if constexpr (sizeof(Out) == 4) {
      return bits_as<uint32_t>(value(first + i));
    } else {
      const float low = value(first + 2 * i), high = value(first + 2 * i + 1);
      return std::is_same_v<Out, __half> ? half_pair(low, high) : bfloat_pair(low, high);
    }
  };
  return {word(0), word(1), word(2), word(3)};
}

template <class Out, int kCount>
JAXGGML_FN void store_values(uint32_t to, auto value) {
#pragma unroll
  for (int i = 0; i < kCount; i += 16 / sizeof(Out), to += 16) {
    shared_at<uint4>(to) = chunk_from<Out>(value, i);
  }
}

// Any byte, read as a bfloat16, is itself times 2^-133. One multiply-add centres two codes exactly,
// so that rounding the scale costs little, and a second one scales them.
template <Blocked F>
JAXGGML_FN auto bfloat_pairs(const Run& run, float factor) {
  constexpr uint32_t kLift = F::kSigned ? 128 : 0;
  // Codes beside a min start at 0, and fill the bits that the block has for them.
  constexpr int kMiddle = F::kHasMin ? 1 << (F::kBytes * 8 / F::kValues - 2) : F::kZero;
  const float scale = run.scale[0] * factor;
  const PairScaler centre(0x1p127f, -0x1p-6f * (kLift + kMiddle));
  const PairScaler stretch(0x1p6f * scale,
                           F::kHasMin ? kMiddle * scale - run.min[0] * factor : -0.0f);
  return [=](int i) {
    const uint32_t word = run.codes.words[i / 2] ^ kLift * 0x01010101;
    return stretch(centre(permute(word, 0, i % 2 ? 0x4342 : 0x4140)));
  };
}

template <Blocked F, class Out>
JAXGGML_FN void unpack_values(uint32_t from, uint32_t, float factor, uint32_t to) {
  static_assert(kPieceValues % F::kValues == 0 && F::kGroup == kRunValues);
  const LoadedBlocks<F, kPieceValues / F::kValues> blocks(&shared_at<uint8_t>(from), F::grid());
#pragma unroll
  for (int i = 0; i < kPieceValues / kRunValues; ++i, to += kRunValues * sizeof(Out)) {
    const Run run = blocks.run(i);
    if constexpr (sizeof(Out) == 4) {
      store_values<Out, kRunValues>(to, [&](int j) { return value_of<F>(run, j) * factor; });
    } else {
      const auto pair = bfloat_pairs<F>(run, factor);
#pragma unroll
      for (int j = 0; j < 16; j += 4) {
        shared_at<uint4>(to + 4 * j) = {pair(j), pair(j + 1), pair(j + 2), pair(j + 3)};
      }
    }
  }
}

template <class F, class Out, int kCount>
JAXGGML_FN void unpack_aligned(uint32_t from, float factor, uint32_t to) {
  constexpr int kPerWord = 4 / F::kBytes;
  uint32_t words[kCount / kPerWord];
  read_shared<16, kCount / kPerWord>(&shared_at<uint8_t>(from), words);
  store_values<Out, kCount>(
      to, [&](int i) { return F::value(words[i / kPerWord], i % kPerWord) * factor; });
}

template <class F, class Out>
JAXGGML_FN void unpack_values(uint32_t from, uint32_t count, float factor, uint32_t to) {
  if constexpr (F::kBytes == 1) {
    if (from % 16 == 0 && count >= kPieceValues) {
      return unpack_aligned<F, Out, kPieceValues>(from, factor, to);
    }
  }
#pragma unroll 1
  for (uint32_t i = 0; i < min(count, kPieceValues);
       i += 16, from += 16 * F::kBytes, to += 16 * sizeof(Out)) {
    if (from % 16 == 0 && i + 16 <= count) {
      unpack_aligned<F, Out, 16>(from, factor, to);
    } else {
      store_values<Out, 16>(to, [&](int j) {
        const auto bits = i + j < count ? shared_at<typename F::Storage>(from + j * F::kBytes) : 0;
        return F::value(bits, 0) * factor;
      });
    }
  }
}

// `format` is a place in kCacheTypes.
JAXGGML_FN void visit_cache_format(uint32_t format, auto visitor) {
  with_constant<0, std::size(kCacheTypes) - 1>(format, [&](auto index) JAXGGML_INLINE {
    constexpr int32_t kType = kCacheTypes[index];
    visit_format(kType, [&]<class F>(F) JAXGGML_INLINE {
      if constexpr (F::kId == kType) visitor(F{});
    });
  });
}

// One thread unpacks a piece of a row that has `count` values left, times `factor`. Past the row's
// end it writes zeros, up to a multiple of 16, and then perhaps anything.
template <class Out>
__device__ __noinline__ void unpack_piece(uint32_t format, uint32_t from, uint32_t count,
                                          float factor, uint32_t to) {
  visit_cache_format(
      format, [&]<class F>(F) JAXGGML_INLINE { unpack_values<F, Out>(from, count, factor, to); });
}

// The 16 pairs of a run of a lower row and of an upper row, alternately, as `mma` takes them.
struct Fragments {
  uint32_t words[kRunValues];
};

// Blocks become bfloat16, and FP8 becomes float16.
JAXGGML_FN Fragments unpack_fragments(uint32_t format, uint32_t lower, uint32_t upper) {
  Fragments fragments;
  visit_cache_format(format, [&]<class F>(F) JAXGGML_INLINE {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const uint8_t* from = &shared_at<uint8_t>(row ? upper : lower);
      if constexpr (Blocked<F>) {
        const auto pair = bfloat_pairs<F>(
            F::decode(Block<SharedBytes<F::kBytes>>{SharedBytes<F::kBytes>(from)}, 0), 1);
#pragma unroll
        for (int i = 0; i < 16; ++i) fragments.words[2 * i + row] = pair(i);
      } else if constexpr (F::kBytes == 1) {
        uint32_t words[8];
        read_shared<16, 8>(from, words);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const uint16_t pair = words[i / 2] >> i % 2 * 16;
          fragments.words[2 * i + row] =
              bits_as<uint32_t>(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
        }
      } else {
        __builtin_unreachable();
      }
    }
  });
  return fragments;
}

// A step of keys or values in shared memory, as plain floats.
struct Tile {
  uint32_t address, pitch;
};

// Looks for floats that are not finite. `exponents` marks those of the floats in a word.
class FinitenessCheck {
 public:
  JAXGGML_FN explicit FinitenessCheck(uint32_t exponents)
      : exponents_(exponents), ones_(exponents & ~(exponents << 1)) {}

  // Adding 1 to an exponent of all ones carries into the sign.
  JAXGGML_FN void add(uint4 x) {
    carries_ |= raised(x.x) | raised(x.y) | raised(x.z) | raised(x.w);
  }
  JAXGGML_FN bool has_failed() const { return carries_ & (exponents_ + ones_); }

 private:
  JAXGGML_FN uint32_t raised(uint32_t word) const { return (word & exponents_) + ones_; }

  const uint32_t exponents_, ones_;
  uint32_t carries_ = 0;
};

JAXGGML_FN uint32_t exponents_of(Factors pair) {
  return pair == Factors::kHalf ? 0x7C007C00 : 0x7F807F80;
}

// A hidden position has the weight 0, but 0 times NaN is NaN. So this clears each row that is not
// all finite, and gives their bits.
template <int kRows>
__device__ __noinline__ uint32_t scrub(Tile tile, uint32_t row_bytes, uint32_t exponents) {
  const uint32_t lane = threadIdx.x % 32, row = tile.address + lane % kRows * tile.pitch;
  const auto for_each_chunk = [&](auto visit) {
#pragma unroll 4
    for (uint32_t i = lane / kRows * 16; i < row_bytes; i += 32 / kRows * 16) {
      visit(shared_at<uint4>(row + i));
    }
  };
  FinitenessCheck check(exponents);
  for_each_chunk([&](uint4 x) { check.add(x); });
  uint32_t spoilt = __ballot_sync(~0u, check.has_failed());
  if (kRows == 16) spoilt = (spoilt | spoilt >> 16) & 0xFFFF;
  if (spoilt >> lane % kRows & 1) {
    for_each_chunk([](uint4& x) { x = {}; });
    ptx::fence_bulk_copies();
  }
  __syncwarp();
  return spoilt;
}

}  // namespace jaxggml::cuda
