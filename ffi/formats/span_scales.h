// The scales of 256 values at once, for CPUs, where one at a time costs more than their codes do.
//
// Any format gets them from its `decode`. The overloads give the same numbers in fewer steps.
#pragma once

#include "formats/span.h"

namespace jaxggml::inline JAXGGML_TARGET {

// A format whose groups have 32 values fills only the first eight of each.
struct SpanScales {
  EightFloats scale[2], min[2];
};

// Of the first `runs` runs of `blocks`; the rest are zero.
template <Blocked F>
JAXGGML_FN SpanScales scales_of_runs(const uint8_t* blocks, int runs) {
  constexpr int kGroups = kRunValues / F::kGroup;
  float scales[16] = {}, mins[16] = {};
  JAXGGML_UNROLL
  for (int i = 0; i < 8; ++i) {
    if (i >= runs) break;
    const Run run = run_at<F>(blocks, i);
    for (int j = 0; j < kGroups; ++j) {
      scales[i * kGroups + j] = run.scale[j];
      mins[i * kGroups + j] = run.min[j];
    }
  }
  const auto from = [](const float* x) { return eight<EightFloats>([&](int i) { return x[i]; }); };
  return {{from(scales), from(scales + 8)}, {from(mins), from(mins + 8)}};
}

template <Blocked F>
JAXGGML_FN SpanScales span_scales(F, Block span) {
  return scales_of_runs<F>(span.data, 8);
}

JAXGGML_FN EightFloats to_floats(EightInts x) { return __builtin_convertvector(x, EightFloats); }
JAXGGML_FN uint64_t u64(Block block, int at) { return load<uint64_t>(block.data + at); }
JAXGGML_FN uint64_t in_every_byte(uint8_t byte) { return byte * 0x0101010101010101u; }

// Eight consecutive fields of a word.
JAXGGML_FN EightInts bit_fields(uint32_t word, int width) {
  const EightInts places = {0, 1, 2, 3, 4, 5, 6, 7};
  return (static_cast<int32_t>(word) + EightInts{}) >> places * width & ((1 << width) - 1);
}

JAXGGML_FN EightFloats odd_scales(float d, EightInts scales) {
  return d * to_floats(scales + scales + 1);
}

template <OneOf<Q4_0, Q5_0, Q8_0, IQ4_NL> F>
JAXGGML_FN SpanScales span_scales(F, Block span) {
  return {{halves(span, 0, F::kBytes)}};
}

template <OneOf<Q4_1, Q5_1> F>
JAXGGML_FN SpanScales span_scales(F, Block span) {
  return {{halves(span, 0, F::kBytes)}, {-halves(span, 2, F::kBytes)}};
}

template <OneOf<Q2_K> F>
JAXGGML_FN SpanScales span_scales(F, Block block) {
  const EightInts first = bytes(block, 0), second = bytes(block, 8);
  const float d = block.f16(80), dmin = block.f16(82);
  return {{d * to_floats(first & 15), d * to_floats(second & 15)},
          {dmin * to_floats(first >> 4 & 15), dmin * to_floats(second >> 4 & 15)}};
}

template <OneOf<Q3_K> F>
JAXGGML_FN SpanScales span_scales(F, Block block) {
  const uint64_t low = u64(block, 96), word = block.u32(104), high = word | word >> 2 << 32;
  const auto part = [&](int shift) {
    const uint64_t bytes = (low >> shift & in_every_byte(15)) | (high >> shift & in_every_byte(3))
                                                                    << 4;
    return block.f16(108) * to_floats(widen_bytes(bytes) - 32);
  };
  return {{part(0), part(4)}};
}

template <OneOf<Q4_K, Q5_K> F>
JAXGGML_FN SpanScales span_scales(F, Block block) {
  const auto six_bits = [&](int which) {
    const uint32_t word = block.u32(4 + 4 * which);
    const uint64_t late = (block.u32(12) >> 4 * which & 0x0F0F0F0F) | (word >> 2 & 0x30303030);
    return to_floats(widen_bytes((word & 0x3F3F3F3F) | late << 32));
  };
  return {{block.f16(0) * six_bits(0)}, {block.f16(2) * six_bits(1)}};
}

template <OneOf<Q6_K> F>
JAXGGML_FN SpanScales span_scales(F, Block block) {
  const float d = block.f16(208);
  return {{d * to_floats(bytes(block, 192)), d * to_floats(bytes(block, 200))}};
}

template <OneOf<IQ1_S> F>
JAXGGML_FN SpanScales span_scales(F, Block block) {
  return {{odd_scales(block.f16(0) / 8, bit_field(shorts(block, 34), 12, 3))}};
}

template <OneOf<IQ1_M> F>
JAXGGML_FN SpanScales span_scales(F, Block block) {
  const auto quarter = [&](int i) { return block.u16(48 + 2 * i) >> 12 << 4 * i; };
  const uint16_t half = quarter(0) | quarter(1) | quarter(2) | quarter(3);
  const EightFloats d = widen_halves(half + EightShorts{}) / 8;
  const auto part = [&](int at) {
    return d * odd_scales(1, bit_fields((block.u16(at) & 0xFFF) | block.u16(at + 2) << 12, 3));
  };
  return {{part(48), part(52)}};
}

template <OneOf<IQ2_XS, IQ2_S> F>
JAXGGML_FN SpanScales span_scales(F, Block block) {
  const auto part = [&](int at) {
    return odd_scales(block.f16(0) / 8, bit_fields(block.u32(at), 4));
  };
  return {{part(F::kBytes - 8), part(F::kBytes - 4)}};
}

template <OneOf<IQ2_XXS> F>
JAXGGML_FN SpanScales span_scales(F, Block block) {
  return {{odd_scales(block.f16(0) / 8, alternate_words(block, 2, 1) >> 28 & 15)}};
}

template <OneOf<IQ3_XXS> F>
JAXGGML_FN SpanScales span_scales(F, Block block) {
  return {{odd_scales(block.f16(0) / 4, words(block, 66) >> 28 & 15)}};
}

template <OneOf<IQ3_S> F>
JAXGGML_FN SpanScales span_scales(F, Block block) {
  return {{odd_scales(block.f16(0), bit_fields(block.u32(106), 4))}};
}

template <OneOf<IQ4_XS> F>
JAXGGML_FN SpanScales span_scales(F, Block block) {
  const EightInts scales = bit_fields(block.u32(4), 4) | bit_fields(block.u16(2), 2) << 4;
  return {{block.f16(0) * to_floats(scales - 32)}};
}

template <OneOf<MXFP4> F>
JAXGGML_FN SpanScales span_scales(F, Block span) {
  const EightInts exponents =
      eight<EightInts>([&](int i) -> int32_t { return span.u32(i * F::kBytes); }) & 0xFF;
  const EightInts normal = (exponents - 1) * (1 << 23), subnormal = (exponents + 1) << 21;
  return {{EightFloats(normal > subnormal ? normal : subnormal)}};
}

template <OneOf<NVFP4> F>
JAXGGML_FN SpanScales span_scales(F, Block span) {
  typedef uint8_t SixteenBytes __attribute__((vector_size(16)));
  typedef uint32_t FourWords __attribute__((vector_size(16)));
  const auto word = [&](int i) { return span.u32(i * F::kBytes); };
  const auto bytes = SixteenBytes(FourWords{word(0), word(1), word(2), word(3)});
  const SixteenBytes kept = bytes & 0x7F & SixteenBytes(bytes != 0x7F);
  const auto part = [&](int at) {
    const auto wide = eight<EightShorts>([&](int i) -> uint16_t { return kept[at + i]; });
    return 128 * widen_halves(wide << 7);
  };
  return {{part(0), part(8)}};
}

}  // namespace jaxggml::inline JAXGGML_TARGET
