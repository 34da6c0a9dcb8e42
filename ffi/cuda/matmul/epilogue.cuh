// Takes a warp's sums to memory, 32 tokens at a time: as results, or as partial sums.
#pragma once

#include "cuda/matmul/engine.cuh"
#include "cuda/matmul/operands.cuh"
#include "cuda/matmul/schedule.cuh"

namespace jaxggml::cuda {

// A thread's two rows. With a gate they are the same row of the two matrices, so that the GLU
// needs nothing from other threads.
struct RowPair {
  const Stack &lower_stack, &upper_stack;
  uint32_t lower, upper;  // In their matrices, counted from the tile's first row.
  uint32_t upper_in_slot;

  JAXGGML_FN static RowPair of(const Product& product, uint32_t team_warp) {
    const uint32_t group = threadIdx.x % 32 / 4;
    const bool gated = product.gate.data;
    const uint32_t lower = team_warp * (gated ? 8 : 16) + group;
    return {product.up, gated ? product.gate : product.up, lower, gated ? lower : lower + 8,
            lower + (gated ? kTileRows / 2 : 8)};
  }
};

template <bool kFp8>
class TileEpilogue {
 public:
  // Requests the rows' scales and biases, so it is best made before the sums are.
  JAXGGML_FN TileEpilogue(const MatmulPass& pass, const Item& item, const RowPair& pair)
      : pass_(pass),
        item_(item),
        lower_(item.first_row + pair.lower),
        upper_(item.first_row + pair.upper),
        lower_terms_(pair.lower_stack.terms(item.matrix, min(lower_, rows() - 1))),
        upper_terms_(pair.upper_stack.terms(item.matrix, min(upper_, rows() - 1))) {}

  template <int kCount>
  JAXGGML_FN void store(float (&sums)[kCount]) const {
#pragma unroll 1
    for (uint32_t chunk = 0; 32 * chunk < item_.tokens; ++chunk) {
      float lower[8], upper[8];
      with_constant<0, kCount / 16 - 1>(chunk, [&](auto at) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          lower[i] = sums[16 * at + i / 2 * 4 + i % 2];
          upper[i] = sums[16 * at + i / 2 * 4 + i % 2 + 2];
        }
        pin(lower);
        pin(upper);
      });
      store_chunk(32 * chunk + threadIdx.x % 4 * 2, lower, upper);
    }
  }

 private:
  JAXGGML_FN uint32_t rows() const { return pass_.product.up.rows; }

  // Calls `body(i, token - first)` for the thread's tokens from `first` on that the tile has.
  JAXGGML_FN void for_each_token(uint32_t first, auto body) const {
    const int left = item_.tokens - first;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (i / 2 * 8 + i % 2 < left) body(i, i / 2 * 8 + i % 2);
    }
  }

  template <class T>
  JAXGGML_FN void store_row(T* first_token, uint32_t first, uint32_t row, auto value) const {
    if (row >= rows()) return;
    T* to = first_token + uint64_t{first} * rows() + row;
    for_each_token(first, [&](int i, uint32_t token) { to[uint64_t{token} * rows()] = value(i); });
  }

  JAXGGML_FN void store_chunk(uint32_t first, float (&lower)[8], float (&upper)[8]) const {
    const Product& product = pass_.product;
    const uint64_t first_slot = uint64_t{item_.token_tile} * pass_.tiles.size;
    if constexpr (kFp8) {
      const float* scales = pass_.panels.token_scales + first_slot + first;
      for_each_token(first, [&](int i, int token) {
        lower[i] *= scales[token];
        upper[i] *= scales[token];
      });
    }

    const bool gated = product.gate.data;
    if (pass_.sums[0].data) {
      const uint64_t at = item_.split * pass_.sums[0].split_floats + first_slot * rows();
      store_row(pass_.sums[0].data + at, first, lower_, [&](int i) { return lower[i]; });
      store_row(pass_.sums[gated].data + at, first, upper_, [&](int i) { return upper[i]; });
      return;
    }

#pragma unroll
    for (int i = 0; i < 8; ++i) lower[i] = lower_terms_(lower[i]), upper[i] = upper_terms_(upper[i]);
    if (gated) product.glu.apply<8>(upper, lower);

    const uint64_t at = uint64_t{item_.first_job} * rows();
    if (product.out.type == FloatType::kF32) {
      float* out = static_cast<float*>(product.out.data) + at;
      store_row(out, first, lower_, [&](int i) { return lower[i]; });
      if (!gated) store_row(out, first, upper_, [&](int i) { return upper[i]; });
    } else {
      store_halves(static_cast<uint16_t*>(product.out.data) + at, first, lower, upper);
    }
  }

  JAXGGML_FN void store_halves(uint16_t* out, uint32_t first, const float (&lower)[8],
                               const float (&upper)[8]) const {
    uint32_t both[8];
    if (pass_.product.out.type == FloatType::kF16) {
#pragma unroll
      for (int i = 0; i < 8; ++i) both[i] = bits_as<uint32_t>(__floats2half2_rn(lower[i], upper[i]));
    } else {
#pragma unroll
      for (int i = 0; i < 8; ++i) both[i] = bfloat_pair(lower[i], upper[i]);
    }

    const bool gated = pass_.product.gate.data;
    if (gated || rows() % 2) {
      store_row(out, first, lower_, [&](int i) { return both[i]; });
      if (!gated) store_row(out, first, upper_, [&](int i) { return both[i] >> 16; });
      return;
    }
    // Neighbouring rows swap halves, so that each store fills whole 32-byte sectors.
    const bool odd = lower_ % 2;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      both[i] = permute(both[i], __shfl_xor_sync(~0u, both[i], 4), odd ? 0x3276 : 0x5410);
    }
    const uint32_t row = odd ? upper_ - 1 : lower_;
    if (row >= rows()) return;
    auto* to = reinterpret_cast<uint32_t*>(out + uint64_t{first} * rows() + row);
    for_each_token(first, [&](int i, uint32_t token) { to[uint64_t{token} * (rows() / 2)] = both[i]; });
  }

  const MatmulPass& pass_;
  const Item& item_;
  const uint32_t lower_, upper_;
  const RowTerms lower_terms_, upper_terms_;
};

}  // namespace jaxggml::cuda
