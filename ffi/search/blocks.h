// Loads blocks of floats, one block in each SIMD lane, and stores their encoded bytes.
#pragma once

#include "search/problem.h"
#include "search/vectors.h"

namespace jaxggml::inline JAXGGML_TARGET::search {

// Values that share a scale. The searches minimize the sum of w · (x − decoded)².
template <int kCount>
struct Group {
  const Floats* x;
  const Floats* w;

  template <int kPart>
  JAXGGML_FN Group<kPart> part(int i) const {
    return {x + i * kPart, w + i * kPart};
  }

  JAXGGML_FN Floats lowest() const {
    Floats low = x[0];
    for (int i = 1; i < kCount; ++i) low = lesser(low, x[i]);
    return low;
  }

  JAXGGML_FN Floats highest() const {
    Floats high = x[0];
    for (int i = 1; i < kCount; ++i) high = greater(high, x[i]);
    return high;
  }

  // The value of the largest magnitude, with its sign.
  JAXGGML_FN Floats peak() const {
    const Floats low = lowest(), high = highest();
    return high > -low ? high : low;
  }
};

// One block for each lane.
template <int kValues>
class Values {
 public:
  // Reads `count` blocks, starting at the value `first`. Spare lanes repeat the last of them.
  Values(const Search& search, int64_t first, int count) {
    const auto start = [&](int lane) {
      return first + (lane < count ? lane : count - 1) * kValues;
    };
    float rows[kWidth][kValues];
    search.x.specialize([&](InputFloats x) {
      for (int lane = 0; lane < kWidth; ++lane) {
        for (int i = 0; i < kValues; ++i) rows[lane][i] = x[start(lane) + i];
      }
    });
    read_values(rows);
    if (!search.importance) {
      for (Floats& w : w_) w = all(1);
      return;
    }
    for (int lane = 0; lane < kWidth; ++lane) {
      const int64_t matrix = start(lane) / (search.matrix_rows * search.columns);
      const int64_t column = start(lane) % search.columns;
      memcpy(rows[lane], search.importance + matrix * search.columns + column, sizeof rows[lane]);
    }
    read_importances(rows);
  }

  Group<kValues> group() const { return {x_, w_}; }
  Ints finite() const { return finite_; }
  // Whether reading changed no bit of the block, and its scales are sure to fit in halves.
  Ints ordinary() const { return ordinary_; }

 private:
  // No format reaches outside this range, and inside it no sum of squares overflows or vanishes.
  static constexpr float kSmallest = 0x1p-36f, kLargest = 0x1p30f;
  // Of the block's largest importance. Columns that never mattered still come out close.
  static constexpr float kLeastWeight = 0x1p-20f;

  JAXGGML_FN static Floats column(const float (&rows)[kWidth][kValues], int i) {
    return from_lanes<Floats>([&](int lane) { return rows[lane][i]; });
  }

  void read_values(const float (&rows)[kWidth][kValues]) {
    Ints largest = {}, unchanged = ~Ints{};
    for (int i = 0; i < kValues; ++i) {
      const Floats x = column(rows, i);
      const Ints size = bits_as<Ints>(magnitude(x));  // As an integer, NaN is above all.
      largest = largest > size ? largest : size;
      x_[i] = magnitude(x) >= kSmallest ? clamp(x, -kLargest, kLargest) : Floats{};
      unchanged &= bits_as<Ints>(x_[i]) == bits_as<Ints>(x);
    }
    finite_ = bits_as<Floats>(largest) < kInfinity;
    ordinary_ = unchanged & (bits_as<Floats>(largest) <= kHalf.largest);
  }

  void read_importances(const float (&rows)[kWidth][kValues]) {
    Floats most = {};
    for (int i = 0; i < kValues; ++i) {
      const Floats w = column(rows, i);
      w_[i] = w >= 0x1p-120f ? clamp(w, 0, 0x1p120f) : Floats{};
      most = greater(most, w_[i]);
    }
    const Floats inverse = ratio_or_zero(all(1), most);
    for (Floats& w : w_) w = most > 0 ? clamp(w * inverse, kLeastWeight, 1) : all(1);
  }

  Floats x_[kValues], w_[kValues];
  Ints finite_, ordinary_;
};

// The bytes of one block for each lane.
template <int kBytes>
class Bytes {
 public:
  explicit Bytes(Ints finite) : finite_(finite) {}

  // Puts the low `width` bits of `value` at `bit` bits after the start of the byte `at`.
  JAXGGML_FN void put(int at, int bit, int width, Ints value) {
    const unsigned word = (8u * at + bit) / 32, shift = (8u * at + bit) % 32;
    const Words field = bits_as<Words>(value) & ((1u << width) - 1);
    words_[word] |= field << shift;
    if (shift + width > 32) words_[word + 1] |= field >> (32 - shift);
  }

  // Puts the bits [from, from + kBits) of each code. Each `kStride` bytes take the next codes in
  // their lowest field, the ones after those in their second field, and so on.
  template <int kBits, int kStride = 1, int kCount>
  JAXGGML_FN void put_planes(int at, const Ints (&codes)[kCount], int from = 0) {
    constexpr int kFields = 8 / kBits;
#pragma GCC unroll 32
    for (unsigned byte = 0; byte < kCount / kFields; ++byte) {
      const Ints* first = codes + byte / kStride * kStride * kFields + byte % kStride;
      Ints fields = {};
      JAXGGML_UNROLL
      for (int i = 0; i < kFields; ++i) {
        fields |= (first[i * kStride] >> from & ((1 << kBits) - 1)) << i * kBits;
      }
      put(at + byte, 0, 8, fields);
    }
  }

  // As a block's scale, this is NaN unless all its values were finite.
  JAXGGML_FN Ints half(Floats d) const {
    return finite_ ? kHalf.code(d) | (bits_as<Ints>(d) >> 16 & 0x8000) : Ints{} + 0x7E00;
  }

  JAXGGML_FN void put_half(int at, Floats d) { put(at, 0, 16, half(d)); }

  void store(uint8_t* out, int count) const {
    for (int lane = 0; lane < count; ++lane) {
      uint32_t block[kWords];
      for (int i = 0; i < kWords; ++i) block[i] = words_[i][lane];
      memcpy(out + lane * kBytes, block, kBytes);
    }
  }

 private:
  typedef uint32_t Words __attribute__((vector_size(sizeof(Ints))));
  static constexpr int kWords = ceil_div(kBytes, 4);

  Words words_[kWords] = {};
  Ints finite_;
};

}  // namespace jaxggml::inline JAXGGML_TARGET::search
