// flash_attn for one tile of queries and one block of positions. Part of kernels.cc.
#pragma once

#include "cpu/attention_tile.h"
#include "cpu/float_math.h"

namespace jaxggml::cpu::inline JAXGGML_TARGET {

// From this many rows, transposing the keys costs less than adding up each product's lanes.
inline constexpr int kRowsToTranspose = 48;

inline void decode_block(const Stack& stack, DecodeKernel decode, CacheBlock block, CacheBlock next,
                         Rows<float> decoded) {
  const int pitch = decoded.pitch;
  for (int i = 0; i < block.count; ++i) {
    const int32_t cell = block.cells[i];
    float* values = decoded[i];
    // Other heads lie between the rows of one, which defeats the hardware's prefetching.
    if (i < next.count && next.cells[i] != Pages::kNoCell) {
      prefetch(stack.row(next.cells[i], next.kv_head), stack.row_bytes);
    }
    if (cell == Pages::kNoCell) {
      memset(values, 0, pitch * sizeof(float));
      continue;
    }
    if (pitch > stack.columns) memset(values + pitch - kPitchFloats, 0, 4 * kPitchFloats);
    decode(stack.row(cell, block.kv_head), stack.columns, values);
    if (!stack.scale.data) continue;
    const float* factors = stack.scale.at(cell, block.kv_head);
    for (int j = 0; j < pitch; j += kWidth) {
      const float factor = factors[stack.scale.columns > 1 ? j >> kScaleTileLog2 : 0];
      store(values + j, factor * load<Floats>(values + j));
    }
  }
}

// Past `block.count` the products are of stale memory, until `hide_outside` overwrites them.
inline void multiply_keys(const AttentionTile& tile, PositionBlock block) {
  const Rows<const float> queries{tile.queries, tile.key_pitch}, keys{tile.decoded, tile.key_pitch};
  const Rows<float> logits{tile.logits, kBlockPositions};
  if (tile.count < kRowsToTranspose) {
    return multiply_by_rows(queries, keys, logits, tile.count, (block.count + 3) & -4, keys.pitch);
  }
  const int columns = tile.attention.key_columns;
  for (int i = 0; i < block.padded(); i += kWidth) {
    for (int j = 0; j < columns; ++j) {
      Floats column;
      for (int lane = 0; lane < kWidth; ++lane) column[lane] = keys[i + lane][j];
      store(tile.transposed + j * kBlockPositions + i, column);
    }
  }
  multiply_by_columns(queries, {tile.transposed, kBlockPositions}, logits, tile.count,
                      block.padded(), columns);
}

// Applies the softcap, the bias and the mask, in loops that vectorize.
JAXGGML_FN void adjust_logits(const Attention& a, const AttentionRow& row, PositionBlock block,
                              float* __restrict logits) {
  const float slope = row.slope, softcap = a.softcap;
  for (int i = 0; softcap && i < block.count; i += kWidth) {
    store(logits + i, softcap * hyperbolic_tangent(load<Floats>(logits + i) / softcap));
  }
  if (a.distance_bias) {
    const float behind = row.own_position - block.start;
    for (int i = 0; i < block.count; ++i) logits[i] -= slope * fabsf(behind - i);
  }
  if (row.bias.data) {
    float biases[kBlockPositions] = {};
    row.bias.specialize([&](InputFloats bias) __attribute__((always_inline)) {
      if (a.bias_strides.last_position) {
        for (int i = 0; i < block.count; ++i) biases[i] = bias[int64_t{block.start} + i];
      } else {
        for (float& each : biases) each = bias[0];
      }
    });
    for (int i = 0; i < block.count; i += kWidth) {
      const Floats bias = load<Floats>(biases + i);
      store(logits + i, bias == -INFINITY ? bias : load<Floats>(logits + i) + slope * bias);
    }
  }
  if (row.mask && a.mask_strides.last_position) {
    const uint8_t* mask = row.mask + block.start;
    for (int i = 0; i < block.count; ++i) {
      const int32_t hidden = -!mask[i], bits = bits_as<int32_t>(logits[i]);
      logits[i] = bits_as<float>((bits & ~hidden) | (bits_as<int32_t>(-INFINITY) & hidden));
    }
  } else if (row.mask && !*row.mask) {
    for (int i = 0; i < block.count; ++i) logits[i] = -INFINITY;
  }
}

JAXGGML_FN void hide_outside(Extent extent, const CacheBlock& block, float* logits) {
  const int first = extent.first - block.start, end = extent.end - block.start;
  for (int i = 0; i < first && i < block.count; ++i) logits[i] = -INFINITY;
  const int shown = end < 0 ? 0 : end < block.count ? end : block.count;
  for (int i = shown; i < block.padded(); ++i) logits[i] = -INFINITY;
  for (int i = 0; block.has_gaps && i < shown; ++i) {
    if (block.cells[i] == Pages::kNoCell) logits[i] = -INFINITY;
  }
}

struct Visibility {
  bool some_seen, some_hidden;
};

// Turns the products into weights, and gives each row's earlier weights their factor in `kept`.
inline Visibility weigh(const AttentionTile& tile, const CacheBlock& block) {
  const bool adjusts = tile.attention.adjusts_logits();
  // Two passes, so that the next row's work can hide the latency of a row's reductions.
  for (int r = 0; r < tile.count; ++r) {
    AttentionRow& row = tile.rows[r];
    float* logits = tile.logits + r * kBlockPositions;
    if (adjusts) adjust_logits(tile.attention, row, block, logits);
    hide_outside(row.extent, block, logits);
    const float earlier = row.softmax.peak;
    Floats peaks = splat(earlier);
    for (int i = 0; i < block.count; i += kWidth) peaks = larger(load<Floats>(logits + i), peaks);
    row.softmax.peak = largest(peaks);
    tile.kept[r] = row.softmax.peak == earlier ? 1 : expf(earlier - row.softmax.peak);
  }
  Ints some_seen = {}, some_hidden = {};
  for (int r = 0; r < tile.count; ++r) {
    Softmax& softmax = tile.rows[r].softmax;
    float* logits = tile.logits + r * kBlockPositions;
    const float base = Softmax::base(softmax.peak);
    Floats sums = {};
    for (int i = 0; i < block.count; i += kWidth) {
      const Floats logit = load<Floats>(logits + i), below = logit - base;
      const Ints hidden = logit == -INFINITY;
      const Floats nothing = bits_as<Floats>(hidden & kLeftOutBits);
      const Floats weight = below < Exponential::kLowest ? nothing : Exponential(below).value();
      store(logits + i, weight);
      sums += weight;
      some_seen |= ~hidden;
      some_hidden |= hidden;
    }
    softmax.sum = softmax.sum * tile.kept[r] + total(sums);
  }
  return {any(some_seen), any(some_hidden)};
}

inline bool all_finite(const float* values, int count) {
  Ints bad = {};
  for (int i = 0; i < count; i += kWidth) bad |= load<Floats>(values + i) * 0 != 0;
  return !any(bad);
}

inline void attend_block(const AttentionTile& tile, const CacheBlock& block,
                         const CacheBlock& next) {
  decode_block(tile.attention.k, tile.decode_keys, block, next, {tile.decoded, tile.key_pitch});
  multiply_keys(tile, block);
  const Visibility visibility = weigh(tile, block);
  if (!visibility.some_seen) return;

  // Latent values are there already, in the keys' first columns.
  const bool latent = tile.attention.latent;
  const int pitch = tile.value_pitch;
  const Rows<float> values{tile.decoded, latent ? tile.key_pitch : pitch};
  if (!latent) decode_block(tile.attention.v, tile.decode_values, block, next, values);
  // A weight of zero does not hide a NaN.
  const bool careful =
      visibility.some_hidden && !all_finite(values.data, block.count * values.pitch);
  (careful ? multiply_by_columns<true> : multiply_by_columns<false>)({tile.logits, kBlockPositions},
                                                                     values, {tile.weighed, pitch},
                                                                     tile.count, pitch, block.count,
                                                                     tile.kept);
}

}  // namespace jaxggml::cpu::inline JAXGGML_TARGET
