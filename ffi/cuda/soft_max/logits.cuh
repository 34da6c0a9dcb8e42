// Loads one thread's part of a soft_max row into registers, exponentiates it and stores the result.
#pragma once

#include "cuda/soft_max/tally.cuh"
#include "formats/types/bf16.h"
#include "formats/types/f16.h"
#include "formats/types/f32.h"

namespace jaxggml::cuda {

// Bytes that move in one aligned access, or two of 16.
template <int kBytes>
struct Packet {
  uint32_t words[ceil_div(kBytes, 4)];

  JAXGGML_FN void load(const void* from) {
    if constexpr (kBytes < 4) {
      words[0] =
          __ldg(static_cast<const std::conditional_t<kBytes == 1, uint8_t, uint16_t>*>(from));
    } else {
      for (int i = 0; i < kUnits; ++i) {
        const Unit unit = __ldg(static_cast<const Unit*>(from) + i);
        memcpy(words + 4 * i, &unit, sizeof unit);
      }
    }
  }

  JAXGGML_FN void store(void* to) const {
    if constexpr (kBytes == 2) {
      *static_cast<uint16_t*>(to) = words[0];
    } else {
      for (int i = 0; i < kUnits; ++i) {
        Unit unit;
        memcpy(&unit, words + 4 * i, sizeof unit);
        static_cast<Unit*>(to)[i] = unit;
      }
    }
  }

  template <class F>
  JAXGGML_FN float value(int i) const {
    return F::value(words[i * F::kBytes / 4], i % (4 / F::kBytes));
  }

 private:
  using Unit =
      std::conditional_t<kBytes <= 4, uint32_t, std::conditional_t<kBytes == 8, uint2, uint4>>;
  static constexpr int kUnits = ceil_div(kBytes, 16);
};

// Keeps the compiler from working the address out again for every conditional access.
template <class T>
JAXGGML_FN T* pinned(T* pointer) {
  asm volatile("" : "+l"(pointer));
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

JAXGGML_FN void visit_floats(FloatType type, auto visit) {
  if (type == FloatType::kF32) return visit(F32{});
  if (type == FloatType::kF16) return visit(F16{});
  visit(BF16{});
}

// kValues logits of format X, in vectors of kWidth. Each kLanes threads take turns through one run
// of the row, so that all of a thread's addresses are constant distances from its first.
template <class X, int kWidth, int kLanes, int kValues>
class Logits {
 public:
  static constexpr int kVectors = kValues / kWidth;
  static constexpr int kStride = kLanes * kWidth;

  // `thread` counts those of all the row's segments.
  JAXGGML_FN Logits(const SoftMax& problem, uint32_t row, uint32_t thread)
      : s_(problem),
        row_(row),
        column_(thread / kLanes * kLanes * kValues + thread % kLanes * kWidth),
        left_(problem.length - column_),
        first_(int64_t{row} * problem.length + column_) {}

  // Also gives the row's places, which it works out while the values are on their way.
  JAXGGML_FN SoftMax::Places load(bool mask_first) {
    Packet<kWidth * X::kBytes> x[kVectors] = {};
    const auto* from = pinned(static_cast<const typename X::Storage*>(s_.x.data) + first_);
    SoftMax::Places places;
    uint32_t shown;
    if (mask_first) {
      shown = shown_bits(places = s_.places_of(row_));
      for_each_vector([&](int i) {
        if (bit_field(shown, i * kWidth, kWidth)) x[i].load(from + i * kStride);
      });
    } else {
      for_each_vector([&](int i) {
        if (has(i)) x[i].load(from + i * kStride);
      });
      shown = shown_bits(places = s_.places_of(row_));
    }

    const auto scaled = [&](int i, int j) { return s_.scale * x[i].template value<X>(j); };
    if (!s_.bias.data) {
      for_each([&](float& logit, int i, int j) { logit = scaled(i, j); });
    } else if (const float slope = s_.slope_at(places); s_.bias_length == 1) {
      const float term = s_.bias[places.bias];
      for_each([&](float& logit, int i, int j) { logit = biased(scaled(i, j), slope, term); });
    } else {
      visit_floats(s_.bias.type, [&]<class B>(B) {
        Packet<kWidth * B::kBytes> bias[kVectors] = {};
        const auto* terms = static_cast<const typename B::Storage*>(s_.bias.data);
        load_vectors(bias, terms + int64_t{places.bias} * s_.length + column_);
        for_each([&](float& logit, int i, int j) {
          logit = biased(scaled(i, j), slope, bias[i].template value<B>(j));
        });
      });
    }
    for_each([&](float& logit, int i, int j) {
      if (!(shown & 1u << (i * kWidth + j))) logit = -INFINITY;
    });
    return places;
  }

  // Replaces each logit by exp(logit − peak), with a peak of this thread's own.
  JAXGGML_FN Tally exponentiate() {
    Tally tally{kLowestPeak, 0};
    for_each([&](float& logit, int, int) { tally.peak = fmaxf(tally.peak, logit); });
    for_each([&](float& logit, int, int) { tally.total += logit = fast_exp(logit - tally.peak); });
    return tally;
  }

  JAXGGML_FN void store(float factor) const {
    visit_floats(s_.out.type, [&]<class Y>(Y) {
      auto* to = pinned(static_cast<typename Y::Storage*>(s_.out.data) + first_);
      for_each_vector([&](int i) {
        Packet<kWidth * Y::kBytes> y;
        constexpr int kPerWord = 4 / Y::kBytes;
#pragma unroll
        for (int j = 0; j < kWidth; j += kPerWord) {
          const float next = j + 1 < kWidth ? values_[i][j + 1] : 0;
          y.words[j / kPerWord] = word_of(Y{}, factor * values_[i][j], factor * next);
        }
        if (has(i)) y.store(to + i * kStride);
      });
    });
  }

 private:
  JAXGGML_FN static uint32_t word_of(F32, float a, float) { return bits_as<uint32_t>(a); }

  JAXGGML_FN static uint32_t word_of(F16, float a, float b) { return half_pair(a, b); }

  JAXGGML_FN static uint32_t word_of(BF16, float a, float b) { return bfloat_pair(a, b); }

  JAXGGML_FN bool has(int vector) const { return vector * kStride < left_; }

  JAXGGML_FN static void for_each_vector(auto body) {
#pragma unroll
    for (int i = 0; i < kVectors; ++i) body(i);
  }

  JAXGGML_FN void for_each(auto body) {
    for_each_vector([&](int i) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j) body(values_[i][j], i, j);
    });
  }

  JAXGGML_FN void load_vectors(auto& packets, const auto* from) const {
    from = pinned(from);
    for_each_vector([&](int i) {
      if (has(i)) packets[i].load(from + i * kStride);
    });
  }

  // A bit for each value that is within the row, and that the mask does not hide.
  JAXGGML_FN uint32_t shown_bits(SoftMax::Places places) const {
    if (s_.mask_length == 1) {
      if (s_.mask && !s_.mask[places.mask]) return 0;
      const uint32_t vectors = ceil_div<uint32_t>(max(left_, 0), kStride);
      return __funnelshift_lc(~0u, 0, vectors * kWidth);
    }
    Packet<kWidth> mask[kVectors] = {};
    load_vectors(mask, s_.mask + int64_t{places.mask} * s_.length + column_);
    uint32_t bits = 0;
    for_each_vector([&](int i) {
#pragma unroll
      for (int j = 0; j < kWidth; j += 4) {
        // The product gathers the low bits of four bytes in its top byte.
        const uint32_t word = mask[i].words[j / 4];
        bits += (kWidth == 1 ? word : word * 0x01020408 >> 24) << (i * kWidth + j);
      }
    });
    return bits;
  }

  const SoftMax& s_;
  uint32_t row_, column_;
  int32_t left_;
  int64_t first_;
  float values_[kVectors][kWidth];
};

}  // namespace jaxggml::cuda
