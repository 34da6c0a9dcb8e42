// Turns rows of a cache, in shared memory, into plain floats there. No other part of attention
// knows the formats, so any pair of them runs the same kernel.
#pragma once

#include <utility>

#include "core/attention.h"
#include "cuda/matmul/operands.cuh"
#include "cuda/matvec/span.cuh"
#include "formats/list.h"

namespace jaxggml::cuda {

extern __shared__ __align__(1024) uint8_t attention_shared[];

template <class T>
JAXGGML_FN T& shared_at(uint32_t offset) {
  return *reinterpret_cast<T*>(attention_shared + offset);
}

JAXGGML_FN uint32_t shared_address_of(uint32_t offset) {
  return ptx::shared_address(attention_shared) + offset;
}

JAXGGML_FN uint32_t half_pair(float low, float high) {
  return bits_as<uint32_t>(__floats2half2_rn(low, high));
}

// Stores `value(i)` for kCount values.
template <class Out, int kCount>
JAXGGML_FN void store_values(uint32_t to, auto value) {
#pragma unroll
  for (int i = 0; i < kCount; i += 16 / sizeof(Out), to += 16) {
    if constexpr (sizeof(Out) == 4) {
      shared_at<float4>(to) = {value(i), value(i + 1), value(i + 2), value(i + 3)};
    } else {
      const auto pair = [&](int j) { return bfloat_pair(value(i + j), value(i + j + 1)); };
      shared_at<uint4>(to) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
}

// Any byte, read as a bfloat16, is itself times 2^-133. One multiply-add centres two codes exactly,
// so that rounding the scale costs little, and a second one scales them.
template <Blocked F>
JAXGGML_FN void store_as_bfloat(uint32_t to, const Run& run, float factor) {
  constexpr uint32_t kLift = F::kSigned ? 128 : 0;
  // Codes beside a min start at 0, and fill the bits that the block has for them.
  constexpr int kMiddle = F::kHasMin ? 1 << (F::kBytes * 8 / F::kValues - 2) : F::kZero;
  const float scale = run.scale[0] * factor;
  const PairScaler centre(0x1p127f, -0x1p-6f * (kLift + kMiddle));
  const PairScaler stretch(0x1p6f * scale, F::kHasMin ? kMiddle * scale - run.min[0] * factor : -0.0f);
  const auto pair = [&](int i) {
    const uint32_t word = run.codes.words[i / 2] ^ kLift * 0x01010101;
    return stretch(centre(permute(word, 0, i % 2 ? 0x4342 : 0x4140)));
  };
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    shared_at<uint4>(to + 4 * i) = {pair(i), pair(i + 1), pair(i + 2), pair(i + 3)};
  }
}

template <Blocked F, class Out>
JAXGGML_FN void unpack_values(uint32_t row, uint32_t first, uint32_t columns, float factor,
                              uint32_t to) {
  static_assert(F::kValues == kRunValues && F::kGroup == kRunValues);
  const auto run_at = [&](uint32_t column) {
    // A row may end after the first run, which then stands in for the second.
    const uint32_t place = row + min(column, columns - kRunValues) / kRunValues * F::kBytes;
    return F::decode(Block<SharedBytes<F::kBytes>>{{attention_shared, place}}, 0);
  };
  const Run runs[] = {run_at(first), run_at(first + kRunValues)};
#pragma unroll
  for (const Run& run : runs) {
    if constexpr (sizeof(Out) == 4) {
      store_values<Out, kRunValues>(to, [&](int i) { return value_of<F>(run, i) * factor; });
    } else {
      store_as_bfloat<F>(to, run, factor);
    }
    to += kRunValues * sizeof(Out);
  }
}

template <class F, class Out>
JAXGGML_FN void unpack_values(uint32_t row, uint32_t first, uint32_t columns, float factor,
                              uint32_t to) {
  constexpr int kPerWord = 4 / F::kBytes;
  const auto unpack_aligned = [&]<int kCount>(uint32_t i) {
    uint32_t words[kCount / kPerWord];
    read_shared<16, kCount / kPerWord>(attention_shared, row + (first + i) * F::kBytes, words);
    store_values<Out, kCount>(to + i * sizeof(Out), [&](int j) {
      return F::value(words[j / kPerWord], j % kPerWord) * factor;
    });
  };
  if (F::kBytes == 1 && row % 16 == 0 && first + 64 <= columns) {
    return unpack_aligned.template operator()<F::kBytes == 1 ? 64 : 16>(0);
  }
#pragma unroll 1
  for (uint32_t i = 0; i < 64 && first + i < round_up(columns, 16u);) {
    if (row % 16 == 0 && first + i + 16 <= columns) {
      unpack_aligned.template operator()<16>(i);
      i += 16;
    } else {
      store_values<Out, 8>(to + i * sizeof(Out), [&](int j) {
        const uint32_t column = first + i + j;
        using Storage = F::Storage;
        return column < columns ? F::value(shared_at<Storage>(row + column * F::kBytes), 0) * factor : 0;
      });
      i += 8;
    }
  }
}

// One thread unpacks the 64 values from `first` on, of a row that has `columns`, times `factor`.
// Past the row's end it writes zeros, up to a multiple of 16, and then perhaps anything.
template <class Out>
__device__ __noinline__ void unpack_piece(int32_t type, uint32_t row, uint32_t first,
                                          uint32_t columns, float factor, uint32_t to) {
  visit_format(type, [&]<class F>(F) JAXGGML_INLINE {
    if constexpr (is_cache_type(F::kId)) unpack_values<F, Out>(row, first, columns, factor, to);
  });
}

// A step of keys or values in shared memory, as plain floats.
struct Tile {
  uint32_t offset, pitch;
};

// A hidden position has the weight 0, but 0 times NaN is NaN. So this clears each row that is not
// all finite, and gives their bits. `exponents` marks those of the floats in a word.
template <int kRows>
__device__ __noinline__ uint32_t scrub(Tile tile, uint32_t row_bytes, uint32_t exponents) {
  const uint32_t lane = threadIdx.x % 32, row = tile.offset + lane % kRows * tile.pitch;
  const auto for_each_chunk = [&](auto visit) {
#pragma unroll 4
    for (uint32_t i = lane / kRows * 16; i < row_bytes; i += 32 / kRows * 16) {
      visit(shared_at<uint4>(row + i));
    }
  };
  // Adding 1 to an exponent of all ones carries into the sign.
  const uint32_t ones = exponents & ~(exponents << 1), signs = exponents + ones;
  const auto raised = [&](uint32_t word) { return (word & exponents) + ones; };
  uint32_t carries = 0;
  for_each_chunk([&](uint4 x) { carries |= raised(x.x) | raised(x.y) | raised(x.z) | raised(x.w); });
  uint32_t spoilt = __ballot_sync(~0u, carries & signs);
  if (kRows == 16) spoilt = (spoilt | spoilt >> 16) & 0xFFFF;
  if (spoilt >> lane % kRows & 1) for_each_chunk([](uint4& x) { x = {}; });
  __syncwarp();
  return spoilt;
}

}  // namespace jaxggml::cuda
