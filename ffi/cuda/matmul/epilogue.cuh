// Stores a warp's sums to global memory, as results or as partial sums.
#pragma once

#include <numeric>

#include "cuda/fast_glu.cuh"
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

  JAXGGML_FN static RowPair of(const Product& product, uint32_t warp_in_group) {
    const uint32_t group = threadIdx.x % 32 / 4;
    const bool gated = product.gate.data;
    const uint32_t lower = warp_in_group * (gated ? 8 : 16) + group;
    return {product.up, gated ? product.gate : product.up, lower, gated ? lower : lower + 8,
            lower + (gated ? kTileRows / 2 : 8)};
  }
};

template <class Operand, int kWidth>
class TileEpilogue {
 public:
  // Starts loading the scales and biases, so construct it before computing the sums. Only a warp
  // that `stores` waits for the copies to its `notes`, so no other may request them.
  JAXGGML_FN TileEpilogue(const MatmulPass& pass, const Item& item, const RowPair& pair,
                          uint32_t* notes, bool stores)
      : pass_(pass), item_(item), lower_(item.first_row + pair.lower), notes_(notes) {
    if (!pass.sums[0].data) {
      lower_terms_ = pair.lower_stack.terms(item.matrix, min(lower_, rows() - 1));
      upper_terms_ = pair.upper_stack.terms(item.matrix, min(upper(), rows() - 1));
    }
    if (!stores) return;
    __syncwarp();
    if constexpr (Operand::kFp8) {
      ptx::wait_for_previous_kernel();
      for (uint32_t i = threadIdx.x % 32 * 4; i < pass.tiles.size; i += 32 * 4) {
        ptx::copy_16(ptx::shared_address(notes_ + i),
                     pass.panels.token_scales + item.first_slot + i);
      }
    } else {
#pragma unroll 1
      for (uint32_t i = threadIdx.x % 32; i < item.tokens; i += 32) {
        if (hands_over()) {
          notes_[i] = i;
        } else if (pass.tiles.routed()) {
          ptx::copy_4(ptx::shared_address(notes_ + i),
                      pass.tiles.groups.jobs + item.first_slot + i);
        } else {
          notes_[i] = first_destination() + i;
        }
      }
    }
    ptx::commit_copies();
  }

  template <int kCount>
  JAXGGML_FN void store(float (&sums)[kCount]) const {
    ptx::wait_for_copies<0>();
    __syncwarp();
    if constexpr (Operand::kFp8) {
#pragma unroll
      for (int i = 0; i < kCount; i += 4) {
        const float2 scales = reinterpret_cast<const float2*>(notes_)[i + threadIdx.x % 4];
#pragma unroll
        for (int j = 0; j < 4; ++j) sums[i + j] *= j % 2 ? scales.y : scales.x;
      }
    }
    if (hands_over()) clear_padding();
    if (is_plain() && !gated()) return store_plain(sums);
    if constexpr (!Operand::kFp8) {
      if (is_plain() && FastGlu::suits(pass_.product.glu)) return store_gated(sums);
    }
    constexpr int kChunk = std::gcd(kWidth, 32), kTokens = kChunk / 4;  // The warp's; the thread's.
#pragma unroll 1
    for (uint32_t chunk = 0; chunk < kWidth / kChunk && kChunk * chunk < item_.tokens; ++chunk) {
      const uint32_t first = kChunk * chunk + threadIdx.x % 4 * 2;
      Chunk<kTokens> values{int(item_.tokens - first)};
#pragma unroll
      for (int i = 0; i < kTokens; i += 2) {
        const uint2 to = destinations(first + i / 2 * 8);
        values.to[i] = to.x, values.to[i + 1] = to.y;
      }
      with_constant<0, kWidth / kChunk - 1>(chunk, [&](auto at) {
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
          values.lower[i] = sums[2 * kTokens * at + i / 2 * 4 + i % 2];
          values.upper[i] = sums[2 * kTokens * at + i / 2 * 4 + i % 2 + 2];
        }
        pin(values.lower);
        pin(values.upper);
      });
      store_chunk(values);
    }
  }

 private:
  template <int kTokens>
  struct Chunk {
    int left;  // The tile's tokens from the thread's first one on.
    uint32_t to[kTokens];
    float lower[kTokens], upper[kTokens];
  };

  JAXGGML_FN bool gated() const { return pass_.tile_rows < kTileRows; }
  JAXGGML_FN uint32_t rows() const { return pass_.matrix_rows; }
  JAXGGML_FN uint32_t upper() const { return gated() ? lower_ : lower_ + 8; }

  JAXGGML_FN bool hands_over() const { return !Operand::kFp8 && pass_.next.data; }

  // For 16-bit results: where destination 0 would have the row, and how far the others lie apart.
  // In the next product's panels, that holds for every eighth token, from `token` on.
  JAXGGML_FN uint16_t* start_of(uint32_t row, uint32_t token) const {
    if (!hands_over()) return static_cast<uint16_t*>(pass_.product.out.data) + row;
    return value_at(pass_.next, {item_, token}, row) - token * pitch();
  }
  JAXGGML_FN uint32_t pitch() const { return hands_over() ? kPanelBytes / 2 : rows(); }

  // The next product reads whole stages, which must be zeros past our last row.
  JAXGGML_FN void clear_padding() const {
    const uint32_t end = lower_ < rows() ? pass_.next.per_tile * (kPanelBytes / 2) : 0;
#pragma unroll 1
    for (uint32_t column = rows() + lower_; column < end; column += rows()) {
#pragma unroll 1
      for (uint32_t token = threadIdx.x % 4; token < item_.tokens; token += 4)
        *value_at(pass_.next, {item_, token}, column) = 0;
    }
  }

  // A token's destination is its row in the results or in the partial sums. With ids, that is its
  // job. In the next product's panels, it is its place in the tile.
  JAXGGML_FN uint32_t first_destination() const {
    return pass_.sums[0].data ? item_.first_slot : item_.first_job;
  }

  // Of an even token and the next.
  JAXGGML_FN uint2 destinations(uint32_t token) const {
    if constexpr (!Operand::kFp8) return *reinterpret_cast<const uint2*>(notes_ + token);
    return {first_destination() + token, first_destination() + token + 1};
  }

  JAXGGML_FN bool is_plain() const {
    return !pass_.sums[0].data && pass_.product.out.type != FloatType::kF32 && rows() % 2 == 0 &&
           !pass_.product.residual.values.data;
  }

  // The tensor cores wait meanwhile, so the commonest case has no branches.
  template <int kCount>
  JAXGGML_FN void store_plain(float (&sums)[kCount]) const {
    const uint32_t first = threadIdx.x % 4 * 2;
    // Neighbouring rows swap halves, so that each store fills whole 32-byte sectors.
    const bool odd = lower_ % 2;
    const uint32_t row = odd ? upper() - 1 : lower_;
    const int left = row < rows() ? item_.tokens - first : 0;
    auto* out = static_cast<uint16_t*>(pass_.product.out.data) + row;
    asm volatile("" : "+l"(out));  // Leaves one multiply-add for each address.
    __builtin_assume(__isGlobal(out));
    uint2 to;
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int at = i / 2 * 4 + i % 2, token = i / 2 * 8 + i % 2;
      const uint32_t both = narrow(lower_terms_(Operand::kUnit * sums[at]),
                                   upper_terms_(Operand::kUnit * sums[at + 2]));
      const uint32_t pair = permute(both, __shfl_xor_sync(~0u, both, 4), odd ? 0x3276 : 0x5410);
      if (i % 2 == 0) to = destinations(first + token);
      char* at_token = reinterpret_cast<char*>(out) + uint64_t{i % 2 ? to.y : to.x} * (2 * rows());
      if (token < left) *reinterpret_cast<uint32_t*>(at_token) = pair;
    }
  }

  // The same with a gate. Eight rows by eight tokens are transposed, which leaves a lane with two
  // neighbouring rows of one token.
  template <int kCount>
  JAXGGML_FN void store_gated(float (&sums)[kCount]) const {
    const FastGlu glu(pass_.product.glu);
    const uint32_t first = threadIdx.x % 32 / 4, row = lower_ - first + threadIdx.x % 4 * 2;
    const int left = row < rows() ? item_.tokens - first : 0;
    uint16_t* const out = start_of(row, first);
    const uint32_t apart = pitch();
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const auto result = [&](int j) {
        return glu(upper_terms_(Operand::kUnit * sums[i + j + 2]),
                   lower_terms_(Operand::kUnit * sums[i + j]));
      };
      const uint32_t pair = ptx::transpose(narrow(result(0), result(1)));
      uint16_t* at_token = out + uint64_t{notes_[first + 2 * i]} * apart;
      if (2 * i < left) *reinterpret_cast<uint32_t*>(at_token) = pair;
    }
  }

  JAXGGML_FN uint32_t narrow(float low, float high) const {
    return pass_.product.out.type == FloatType::kF16
               ? bits_as<uint32_t>(__floats2half2_rn(low, high))
               : bfloat_pair(low, high);
  }

  template <int kTokens>
  JAXGGML_FN void store_chunk(Chunk<kTokens>& chunk) const {
    const Product& product = pass_.product;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      chunk.lower[i] = lower_terms_(Operand::kUnit * chunk.lower[i]);
      chunk.upper[i] = upper_terms_(Operand::kUnit * chunk.upper[i]);
    }

    const bool partial = pass_.sums[0].data, ends_gate = gated() && !partial;
    if (ends_gate) product.glu.apply<kTokens>(chunk.upper, chunk.lower);
    const uint32_t upper_row = ends_gate ? rows() : upper();
    if (!Operand::kFp8 && product.residual.values.data && !partial) add_residual(chunk, upper_row);
    const uint64_t at = item_.split * pass_.sums[0].split_floats;
    if (partial || product.out.type == FloatType::kF32) {
      float* out = static_cast<float*>(product.out.data);
      store_row(chunk, (partial ? pass_.sums[0].data : out) + at, lower_, chunk.lower);
      store_row(chunk, (partial ? pass_.sums[gated()].data : out) + at, upper_row, chunk.upper);
    } else {
      uint32_t both[kTokens];
#pragma unroll
      for (int i = 0; i < kTokens; ++i) both[i] = narrow(chunk.lower[i], chunk.upper[i]);
      if (hands_over()) return hand_over(chunk, both);
      uint16_t* out = static_cast<uint16_t*>(product.out.data) + at;
      store_row(chunk, out, lower_, both);
#pragma unroll
      for (int i = 0; i < kTokens; ++i) both[i] >>= 16;
      store_row(chunk, out, upper_row, both);
    }
  }

  template <int kTokens>
  JAXGGML_FN void hand_over(const Chunk<kTokens>& chunk, const uint32_t* values) const {
    if (lower_ >= rows()) return;
    const uint32_t first = threadIdx.x % 4 * 2;
    uint16_t* const starts[] = {start_of(lower_, first), start_of(lower_, first + 1)};
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (i / 2 * 8 + i % 2 < chunk.left) starts[i % 2][chunk.to[i] * pitch()] = values[i];
    }
  }

  // Positions outside the results read a valid one instead, so that no branch separates the loads.
  template <int kTokens>
  JAXGGML_FN void add_residual(Chunk<kTokens>& chunk, uint32_t upper_row) const {
    const Residual& residual = pass_.product.residual;
    residual.values.specialize([&](InputFloats values) JAXGGML_INLINE {
#pragma unroll
      for (int i = 0; i < kTokens; ++i) {
        const uint64_t first = i / 2 * 8 + i % 2 < chunk.left ? uint64_t{chunk.to[i]} * rows() : 0;
        chunk.lower[i] = values[first + min(lower_, rows() - 1)] + residual.factor * chunk.lower[i];
        chunk.upper[i] =
            values[first + min(upper_row, rows() - 1)] + residual.factor * chunk.upper[i];
      }
    });
  }

  template <int kTokens>
  JAXGGML_FN void store_row(const Chunk<kTokens>& chunk, auto* out, uint32_t row,
                            const auto& values) const {
    if (row >= rows()) return;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      if (i / 2 * 8 + i % 2 < chunk.left) out[row + uint64_t{chunk.to[i]} * rows()] = values[i];
    }
  }

  const MatmulPass& pass_;
  const Item& item_;
  const uint32_t lower_;
  // The warp's own word for each token: its destination or, for FP8, which has no ids, its scale.
  uint32_t* const notes_;
  RowTerms lower_terms_, upper_terms_;
};

}  // namespace jaxggml::cuda
