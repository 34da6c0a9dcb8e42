// Rounds several values together, to an entry of a codebook. search/levels.h has the interface.
#pragma once

#include "search/codebook.h"
#include "search/levels.h"

namespace jaxggml::inline JAXGGML_TARGET::search {

// A code has an entry in its low bits, and from this bit on its signs or its shift.
inline constexpr int kSignsBit = 16;

// A codebook has few entries with large values, so the bulk of a group decides its scale.
template <int N>
JAXGGML_FN Floats spread(Group<N> group) {
  Floats squares = {};
  for (int i = 0; i < N; ++i) squares += group.x[i] * group.x[i];
  return root(squares / float{N});
}

// Magnitudes from `Book`, divided by `kUnit`, with a sign each. With `kParity`, an even number of
// each eight values must be negative.
template <class Book, int kUnit, bool kParity>
struct SignedGrid {
  static constexpr int kPerCode = Book::kSize;

  template <int N>
  JAXGGML_FN static Floats extent(Group<N> group) {
    return spread(group);
  }

  template <int N>
  static Moments round(Group<N> group, Floats inverse, Ints* codes) {
    Moments moments;
    for (int first = 0; first < N; first += 8) {
      const Group<8> eight = group.template part<8>(first / 8);
      const Ints signs = choose_signs(eight);
      Floats sizes[8], targets[8], bytes[8];
      for (int i = 0; i < 8; ++i) {
        sizes[i] = (signs & 1 << i) != 0 ? -eight.x[i] : eight.x[i];
        targets[i] = sizes[i] * (inverse * float{kUnit});
      }
      for (int i = 0; i < 8; i += kPerCode) {
        const Ints entry = Book::nearest(targets + i, eight.w + i);
        Book::read(entry, bytes + i);
        if (codes) codes[(first + i) / kPerCode] = entry | signs >> i << kSignsBit;
      }
      for (int i = 0; i < 8; ++i) moments.add(sizes[i], eight.w[i], bytes[i] / float{kUnit});
    }
    return moments;
  }

 private:
  JAXGGML_FN static Ints choose_signs(Group<8> eight) {
    Ints signs = {}, odd = {}, cheapest = {};
    Floats least = all(kInfinity);
    for (int i = 0; i < 8; ++i) {
      const Ints negative = eight.x[i] < 0;
      signs |= negative & 1 << i;
      odd ^= negative;
      // The wrong sign adds 4 · w · |x| · level to the error.
      const Floats cost = eight.w[i] * magnitude(eight.x[i]);
      cheapest = cost < least ? Ints{} + (1 << i) : cheapest;
      least = lesser(least, cost);
    }
    return kParity ? signs ^ (odd & cheapest) : signs;
  }
};

// IQ1's −1, 0 and 1, which each `kSpan` values move up or down by an eighth. A byte of `Book` is
// 8 · value + 8.
template <class Book, int kSpan>
struct ShiftedGrid {
  static constexpr int kPerCode = 8;

  template <int N>
  JAXGGML_FN static Floats extent(Group<N> group) {
    return spread(group);
  }

  template <int N>
  static Moments round(Group<N> group, Floats inverse, Ints* codes) {
    Moments moments;
    const Floats scale = ratio_or_zero(all(1), inverse);
    for (int span = 0; span < N / kSpan; ++span) {
      Ints ups[kSpan / 8], downs[kSpan / 8];
      const Moments up = round_shifted(group.template part<kSpan>(span), inverse, 7, ups);
      const Moments down = round_shifted(group.template part<kSpan>(span), inverse, 9, downs);
      const Ints lower = down.error(scale) < up.error(scale);
      moments.add({lower ? down.cross : up.cross, lower ? down.norm : up.norm});
      for (int i = 0; codes && i < kSpan / 8; ++i) {
        codes[span * kSpan / 8 + i] = lower ? downs[i] | 1 << kSignsBit : ups[i];
      }
    }
    return moments;
  }

 private:
  static Moments round_shifted(Group<kSpan> span, Floats inverse, float zero, Ints* entries) {
    Moments moments;
    for (int part = 0; part < kSpan / 8; ++part) {
      const Group<8> eight = span.template part<8>(part);
      Floats targets[8], bytes[8];
      for (int i = 0; i < 8; ++i) targets[i] = eight.x[i] * (8 * inverse) + zero;
      entries[part] = Book::nearest(targets, eight.w);
      Book::read(entries[part], bytes);
      for (int i = 0; i < 8; ++i) moments.add(eight.x[i], eight.w[i], (bytes[i] - zero) / 8);
    }
    return moments;
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET::search
