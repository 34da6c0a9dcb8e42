// Implements lanes.h for CUDA. One thread holds a run, four bytes to a register.
#pragma once

#include "core/numeric.h"

#define JAXGGML_TARGET device
#define JAXGGML_TABLE alignas(16) static __device__ const uint32_t

namespace jaxggml::inline JAXGGML_TARGET {

// Each nibble of the low half of `select` picks one of the 8 bytes of (low, high). With its top bit
// set, it gives that byte's sign in all eight bits instead.
JAXGGML_FN uint32_t permute(uint32_t low, uint32_t high, uint32_t select) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(select));
  return result;
}

// Decoding is bound by the unit that shifts and masks. As dot products, these two run beside it.
JAXGGML_FN int byte_of(uint32_t word, int i) { return __dp4a(word, 1u << 8 * i, 0u); }
JAXGGML_FN uint32_t upper_half(uint32_t word) { return __dp2a_lo(word, 0x0100u, 0u); }

// An instruction has room for one constant, and the compiler would rebuild a second before every
// use. No kernel has a threadIdx.y, but the compiler cannot know that.
JAXGGML_FN uint32_t in_register(uint32_t constant) { return constant ^ threadIdx.y; }

JAXGGML_FN uint32_t count_bits(uint32_t word) { return __popc(word); }

struct Lanes {
  uint32_t words[8];
};

JAXGGML_FN Lanes from_words(auto word) {
  Lanes lanes;
  JAXGGML_UNROLL
  for (int i = 0; i < 8; ++i) lanes.words[i] = word(i);
  return lanes;
}

JAXGGML_FN Lanes operator|(Lanes a, Lanes b) {
  return from_words([&](int i) { return a.words[i] | b.words[i]; });
}

JAXGGML_FN Lanes field(Lanes lanes, int from, int width, int to = 0) {
  const uint32_t mask = ((1 << width) - 1) * 0x01010101u << to;
  return from_words([&](int i) {
    // A rotation serves either direction, where `from` is not known at compile time.
    const uint32_t word = lanes.words[i], right = (from - to) & 31;
    return (to ? word >> right | word << (-right & 31) : word >> from) & mask;
  });
}

// Below, a product adds up shifted copies of a few bits, spaced so that no two overlap.

JAXGGML_FN Lanes spread_bits(uint32_t word, int to) {
  return from_words([&](int i) {
    const uint32_t nibble = byte_of(word >> i % 2 * 4 & 0x0F0F0F0F, i / 2);
    return nibble * (0x00204081u << to) & 0x01010101u << to;
  });
}

JAXGGML_FN Lanes negate_where(Lanes lanes, auto signs) {
  return from_words([&](int i) {
    // Copies that are nine bits apart bring four of the signs to the bytes' top bits, last first.
    const uint32_t in_top_bits = signs(i / 2) * (0x80402010u >> i % 2 * 4);
    const uint32_t negative = permute(in_top_bits, 0, 0x89AB);
    // No byte is zero, so each one borrows from the next, which the constant makes up for.
    return (lanes.words[i] & ~negative) | ((0x01010100u - lanes.words[i]) & negative);
  });
}

JAXGGML_FN Lanes trits(Lanes lanes, auto digit) {
  return from_words([&](int i) {
    const uint32_t power = 0x511B090301ull >> 8 * digit(i) & 0xFF;  // 1, 3, 9, 27, 81
    const auto front_digit = [&](uint32_t pair) { return (pair * power & 0x00FF00FF) * 3; };
    return permute(front_digit(lanes.words[i] & 0x00FF00FF),
                   front_digit(permute(lanes.words[i], 0, 0x4341)), 0x7351);
  });
}

JAXGGML_FN Lanes swap_middle_quarters(Lanes lanes) {
  return from_words([&](int i) { return lanes.words[i >= 2 && i < 6 ? i ^ 6 : i]; });
}

// The table's values for the four nibbles in the low half of `indices`, whose top bits are moved
// into `upper`, a selector that picks between the results from the table's two halves.
JAXGGML_FN uint32_t lookup_four(Table16 table, uint32_t indices, uint32_t upper) {
  return permute(permute(table.words[0], table.words[1], indices),
                 permute(table.words[2], table.words[3], indices), upper);
}

// Reads shared memory at an address that is a multiple of gcd(kAlignment, 16). It moves whole
// words, so it may touch up to 4 bytes past the range. `slot` is on a word, so in a loop over
// slots, the work that `at` causes is done once.
template <int kAlignment, int kWords>
JAXGGML_FN void read_shared(const uint8_t* slot, uint32_t at, uint32_t* words) {
  const uint8_t* bytes = slot + at;
  const auto read_as = [&]<class Vector>(Vector vector) {
    JAXGGML_UNROLL
    for (int i = 0; i < 4 * kWords / sizeof vector; ++i) {
      vector = reinterpret_cast<const Vector*>(bytes)[i];
      memcpy(words + i * sizeof vector / 4, &vector, sizeof vector);
    }
  };
  if constexpr (kAlignment % 16 == 0 && kWords % 4 == 0) {
    read_as(uint4{});
  } else if constexpr (kAlignment % 8 == 0 && kWords % 2 == 0) {
    read_as(uint2{});
  } else if constexpr (kAlignment % 4 == 0) {
    read_as(uint32_t{});
  } else {
    const auto* aligned = reinterpret_cast<const uint32_t*>(slot + (at & ~3u));
    JAXGGML_UNROLL
    for (int i = 0; i < kWords; ++i) {
      words[i] = __funnelshift_r(aligned[i], aligned[i + 1], 8 * at);
    }
  }
}

template <int kAlignment>
JAXGGML_FN uint32_t misalignment(const uint8_t* shared) {
  return kAlignment % 4 ? __cvta_generic_to_shared(shared) % 4 : 0;
}

template <int kAlignment, int kWords>
JAXGGML_FN void read_shared(const uint8_t* bytes, uint32_t* words) {
  const uint32_t at = misalignment<kAlignment>(bytes);
  read_shared<kAlignment, kWords>(bytes - at, at, words);
}

// Bytes in registers. Offsets must be known at compile time.
template <class Words>
struct RegisterBytes {
  Words words;  // An array, or a pointer to one.
  int first;

  template <int kWords>
  JAXGGML_FN RegisterBytes range(int at) const {
    return {words, first + at};
  }

  JAXGGML_FN uint32_t u8(int at) const { return byte_of(word(at), shift(at)); }

  JAXGGML_FN uint32_t u16(int at) const { return shift(at) ? word(at) >> 16 : word(at) & 0xFFFF; }

  JAXGGML_FN uint32_t u32(int at) const {
    return shift(at) ? permute(word(at), word(at + 4), 0x3210 + 0x1111 * shift(at)) : word(at);
  }

 private:
  JAXGGML_FN uint32_t word(int at) const { return words[(first + at) / 4]; }
  JAXGGML_FN int shift(int at) const { return (first + at) % 4; }
};

// A block of kBytes in memory. Its size says how aligned it is; nothing past it is read.
template <int kBytes>
struct MemoryBytes {
  const uint8_t* data;

  template <int kWords>
  JAXGGML_FN MemoryBytes range(int at) const {
    return {data + at};
  }

  JAXGGML_FN uint32_t u8(int at) const { return data[at]; }

  JAXGGML_FN uint32_t u16(int at) const {
    return kBytes % 2 ? u8(at) | u8(at + 1) << 8 : *reinterpret_cast<const uint16_t*>(data + at);
  }

  JAXGGML_FN uint32_t u32(int at) const {
    return kBytes % 4 ? u16(at) | u16(at + 2) << 16 : *reinterpret_cast<const uint32_t*>(data + at);
  }
};

// A block in shared memory, where reading a little past it is harmless. Small reads from the rows
// of a tile collide on banks, so a range comes to registers in as few loads as it can.
template <int kBytes>
struct SharedBytes : MemoryBytes<kBytes> {
  const uint8_t* slot;
  uint32_t place;

  JAXGGML_FN SharedBytes(const uint8_t* slot, uint32_t place)
      : MemoryBytes<kBytes>{slot + place}, slot(slot), place(place) {}

  JAXGGML_FN explicit SharedBytes(const uint8_t* bytes)
      : SharedBytes(bytes - misalignment<kBytes>(bytes), misalignment<kBytes>(bytes)) {}

  template <int kWords>
  JAXGGML_FN auto range(int at) const {
    RegisterBytes<uint32_t[kWords]> bytes{};
    read_shared<kBytes, kWords>(slot, place + at, bytes.words);
    return bytes;
  }

  JAXGGML_FN uint32_t u32(int at) const { return range<1>(at).u32(0); }
};

// 32 nibbles, each a sign bit over an index into eight magnitudes, in the order of `nibbles`.
struct SignedNibbles {
  uint32_t packed[4];
  uint32_t magnitudes[8];  // Alternately of low and high nibbles.

  // Values 2i and 2i + 1, each as a magnitude in the low byte of 16 bits, and a sign in the top
  // bit.
  JAXGGML_FN uint32_t pair(int i) const {
    const int high = i / 8, at = i % 8;
    const uint32_t signs = packed[at / 2] << (high ? 0 : 4) & 0x80808080;
    return permute(magnitudes[at], signs, 0x5240 + 0x0101 * high + 0x2020 * (at % 2));
  }
};

// A codebook. Lookups in shared memory collide on its banks, so a kernel may repeat each entry, and
// give neighbouring lanes different copies.
struct Grid {
  JAXGGML_FN Grid(const uint32_t* entries) : entries(entries) {}
  JAXGGML_FN Grid(uint32_t address, uint32_t pitch)
      : address(address), pitch(pitch), is_repeated(true) {}

  template <class Entry>
  JAXGGML_FN Entry at(uint32_t index) const {
    if (!is_repeated) return reinterpret_cast<const Entry*>(entries)[index];
    uint32_t own;  // The compiler would add the address's parts to each product in turn.
    asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(own) : "r"(index), "r"(pitch), "r"(address));
    return *static_cast<const Entry*>(__cvta_shared_to_generic(own));
  }

  const uint32_t* entries = nullptr;
  uint32_t address = 0, pitch = 0;  // Of the lane's copy in shared memory, in bytes.
  bool is_repeated = false;
};

template <class Bytes>
struct Block : Bytes {
  using Bytes::u16, Bytes::u32, Bytes::u8;

  Grid grid = nullptr;

  JAXGGML_FN float f16(int at) const { return half_to_float(u16(at)); }

  JAXGGML_FN auto range4(int at) const { return Bytes::template range<1>(at); }
  JAXGGML_FN auto range8(int at) const { return Bytes::template range<2>(at); }

  JAXGGML_FN Lanes bytes(int at) const {
    const auto range = Bytes::template range<8>(at);
    return from_words([&](int i) { return range.u32(4 * i); });
  }

  JAXGGML_FN Lanes nibbles(int at) const {
    const auto packed = Bytes::template range<4>(at);
    return from_words([&](int i) { return packed.u32(i % 4 * 4) >> i / 4 * 4 & 0x0F0F0F0F; });
  }

  JAXGGML_FN Lanes lookup_nibbles(int at, Table16 table) const {
    const auto packed = Bytes::template range<4>(at);
    table.words[0] = in_register(table.words[0]), table.words[2] = in_register(table.words[2]);
    Lanes lanes;
    JAXGGML_UNROLL
    for (int i = 0; i < 4; ++i) {
      // Packed nibbles are byte selectors as they are; the results alternate low and high.
      const uint32_t word = packed.u32(4 * i);
      const uint32_t indices = word & 0x77777777,
                     upper = (word >> 1 & 0x44444444) | in_register(0x32103210);
      const uint32_t first = lookup_four(table, indices, upper);
      const uint32_t second = lookup_four(table, upper_half(indices), upper_half(upper));
      lanes.words[i] = permute(first, second, 0x6420);
      lanes.words[4 + i] = permute(first, second, 0x7531);
    }
    return lanes;
  }

  JAXGGML_FN SignedNibbles signed_nibbles(int at, Table16 table) const {
    const auto packed = Bytes::template range<4>(at);
    const uint32_t low = in_register(table.words[0]), high = table.words[1];
    SignedNibbles nibbles;
    JAXGGML_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint32_t indices = (nibbles.packed[i] = packed.u32(4 * i)) & 0x77777777;
      nibbles.magnitudes[2 * i] = permute(low, high, indices);
      nibbles.magnitudes[2 * i + 1] = permute(low, high, upper_half(indices));
    }
    return nibbles;
  }

  JAXGGML_FN Lanes bit_pairs(int at) const {
    const auto packed = range8(at);
    return from_words(
        [&](int i) { return (packed.u8(i) * 0x1001 & 0x000F000F) * 0x41 & 0x03030303; });
  }

  JAXGGML_FN Lanes grid4(auto index) const {
    return from_words([&](int i) { return grid.at<uint32_t>(index(i)); });
  }

  JAXGGML_FN Lanes grid8(auto index) const {
    Lanes lanes;
    JAXGGML_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint2 entry = grid.at<uint2>(index(i));
      lanes.words[2 * i] = entry.x;
      lanes.words[2 * i + 1] = entry.y;
    }
    return lanes;
  }
};

}  // namespace jaxggml::inline JAXGGML_TARGET
