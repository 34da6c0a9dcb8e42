// Finds the nearest entry of an IQ codebook, exactly and for any importance weights.
//
// An entry's error is that of its first half plus that of its second, and there are at most 81
// different halves. With their errors in a table, an entry costs one minimum, so that trying all
// entries is quicker than finding out which ones to try.
#pragma once

#include "search/blocks.h"

namespace jaxggml::inline JAXGGML_TARGET::search {

// Entries of `kEntrySize` bytes, packed in `kWords`, in which `kLevels` different bytes occur.
template <const auto& kWords, int kEntrySize, int kLevels>
class Codebook {
 public:
  static constexpr int kSize = kEntrySize;

  // The entry whose bytes are closest to `targets`.
  static Ints nearest(const Floats* targets, const Floats* w) {
    Floats firsts[kHalves], seconds[kHalves];
    tabulate<kSize / 2>(targets, w, firsts);
    tabulate<kSize / 2>(targets + kSize / 2, w + kSize / 2, seconds);
    // Each error carries its half's number in its last bits. The offset keeps it from being
    // subnormal, which a minimum may flush.
    for (int i = 0; i < kHalves; ++i) {
      seconds[i] = bits_as<Floats>((bits_as<Ints>(seconds[i] + 0x1p-100f) & ~kNumberBits) | i);
    }

    Floats least = all(kInfinity);
    Ints pair = Ints{} + (kIndex.families[0].first * kHalves + kIndex.seconds[0]);
    const uint8_t* second = kIndex.seconds;
    for (int i = 0; i < kIndex.family_count; ++i) {
      const auto [first, quads] = kIndex.families[i];
      Floats rest = all(kInfinity);
      for (int quad = 0; quad < quads; ++quad, second += 4) {
        rest = lesser(rest, lesser(lesser(seconds[second[0]], seconds[second[1]]),
                                   lesser(seconds[second[2]], seconds[second[3]])));
      }
      const Floats error = firsts[first] + rest;
      pair = error < least ? first * kHalves + (bits_as<Ints>(rest) & kNumberBits) : pair;
      least = lesser(least, error);
    }
    return from_lanes<Ints>([&](int lane) { return int{kIndex.entries[pair[lane]]}; });
  }

  JAXGGML_FN static void read(Ints entry, Floats* bytes) {
    for (int word = 0; word < kSize / 4; ++word) {
      const Ints four =
          from_lanes<Ints>([&](int lane) { return int(kWords[entry[lane] * (kSize / 4) + word]); });
      for (int i = 0; i < 4; ++i) bytes[4 * word + i] = to_floats(four >> 8 * i & 0xFF);
    }
  }

 private:
  static constexpr int combinations(int size) {
    return size ? kLevels * combinations(size - 1) : 1;
  }

  static constexpr int kEntries = sizeof(kWords) / kSize;
  static constexpr int kHalves = combinations(kSize / 2);
  static constexpr int kNumberBits = 127;

  // A half's number has the ranks of its bytes as digits.
  struct Index {
    // The entries that share a first half. Their second halves are repeated to fill whole fours.
    struct Family {
      uint8_t first, quads;
    };

    float levels[kLevels] = {};
    uint16_t entries[kHalves * kHalves] = {};  // By their two halves.
    Family families[kHalves] = {};
    int family_count = 0;
    uint8_t seconds[kEntries + 3 * kHalves] = {};  // Of one family after another.
  };

  static constexpr Index make_index() {
    Index index;
    const auto byte = [](int i) { return kWords[i / 4] >> i % 4 * 8 & 0xFF; };
    bool occurs[256] = {}, is_entry[kHalves * kHalves] = {};
    int ranks[256] = {};
    for (int i = 0; i < kEntries * kSize; ++i) occurs[byte(i)] = true;
    for (int value = 0, rank = 0; value < 256; ++value) {
      if (occurs[value]) index.levels[rank] = value, ranks[value] = rank++;
    }
    for (int entry = 0; entry < kEntries; ++entry) {
      int pair = 0;
      for (int i = 0; i < kSize; ++i) pair = pair * kLevels + ranks[byte(entry * kSize + i)];
      index.entries[pair] = entry, is_entry[pair] = true;
    }
    for (int first = 0, end = 0; first < kHalves; ++first) {
      const int start = end;
      for (int second = 0; second < kHalves; ++second) {
        if (is_entry[first * kHalves + second]) index.seconds[end++] = second;
      }
      while (end % 4) index.seconds[end++] = index.seconds[start];
      if (end > start) {
        index.families[index.family_count++] = {uint8_t(first), uint8_t((end - start) / 4)};
      }
    }
    return index;
  }

  static constexpr Index kIndex = make_index();

  // The error of each combination of `kCount` levels.
  template <int kCount>
  JAXGGML_FN static void tabulate(const Floats* targets, const Floats* w, Floats* errors) {
    if constexpr (kCount == 1) {
      for (int i = 0; i < kLevels; ++i) {
        const Floats miss = *targets - kIndex.levels[i];
        errors[i] = *w * miss * miss;
      }
    } else {
      constexpr int kPart = kCount / 2, kEach = combinations(kPart);
      Floats early[kEach], late[kEach];
      tabulate<kPart>(targets, w, early);
      tabulate<kPart>(targets + kPart, w + kPart, late);
      for (int i = 0; i < kEach; ++i) {
        for (int j = 0; j < kEach; ++j) errors[i * kEach + j] = early[i] + late[j];
      }
    }
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET::search
