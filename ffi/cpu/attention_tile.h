// The arguments that attend.cc passes to an instruction set's attention kernel.
#pragma once

#include "core/attention.h"
#include "cpu/kernels.h"

namespace jaxggml::cpu {

// How many positions are decoded at a time.
inline constexpr int kBlockPositions = 64;

// Rows of floats are padded with zeros to a multiple of this, which is whole pairs of registers.
inline constexpr int kPitchFloats = 16;

// One query, and its softmax so far.
struct AttentionRow {
  Extent extent;
  const uint8_t* mask;
  InputFloats bias;
  int64_t own_position;
  float slope;
  Softmax softmax;
};

// The positions from `start`, of which there are `count`.
struct PositionBlock {
  int32_t start, count;

  JAXGGML_FN int32_t padded() const { return (count + kPitchFloats - 1) & -kPitchFloats; }
};

// Positions of one head of a cache.
struct CacheBlock : PositionBlock {
  const int32_t* cells;  // Of each position. Pages::kNoCell hides it.
  bool has_gaps;         // Whether any of them is that.
  int32_t kv_head;
};

// Queries that share a head of one sequence's cache, and what it takes to attend to a block of it.
struct AttentionTile {
  const Attention& attention;
  DecodeKernel decode_keys, decode_values;

  int32_t count, key_pitch, value_pitch;
  AttentionRow* rows;
  const float* queries;  // [count][key_pitch], times the scale.
  float* weighed;        // [count][value_pitch]: the values, weighed as in each `softmax.sum`.

  // Scratch.
  float* decoded;     // [kBlockPositions][either pitch]
  float* transposed;  // [key_pitch][kBlockPositions]
  float* logits;      // [count][kBlockPositions]
  float* kept;        // [count]
};

}  // namespace jaxggml::cpu
