// rope_store's work on one head of one token, by 16 neighbouring lanes.
#pragma once

#include "cuda/attention/lockstep/pass.h"
#include "cuda/ptx.cuh"
#include "cuda/registers.cuh"
#include "cuda/rope/eight.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {

inline constexpr uint32_t kHeadLanes = 16;

template <class Shape>
class NewHead {
 public:
  static constexpr int kChunks = ceil_div(Shape::kColumns, 8 * kHeadLanes);
  using Chunks = Eight[kChunks];

  // It loads only the angles and the gains, so it can be made before the heads are there.
  JAXGGML_FN NewHead(const Heads& heads, uint32_t token, uint32_t head)
      : heads_(heads),
        columns_(heads.rows.columns),
        row_((uint64_t{token} * heads.count + head) * columns_),
        x_(heads.rows.x.from(row_)) {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) eights_[i] = {heads, token, loaded_column(i)};
  }

  JAXGGML_FN static uint32_t column_of(int i) {
    return 8 * (i * kHeadLanes + threadIdx.x % kHeadLanes);
  }
  JAXGGML_FN bool has(int i) const { return column_of(i) < columns_; }
  JAXGGML_FN uint64_t row() const { return row_; }

  // Columns past the head's end are zero.
  JAXGGML_FN void compute(Chunks& results) const {
    TurnedEight::Loaded loaded[kChunks];
    x_.specialize([&](InputFloats known) JAXGGML_INLINE {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) loaded[i] = eights_[i].load(known, loaded_column(i));
    });
    float squares = 0, factor = 1;
    if (heads_.norm.gain.data) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i)
        squares += sum_of_lanes<1, kHeadLanes>(has(i) ? loaded[i].squares() : 0);
      factor = heads_.norm.factor(squares, columns_);
    }
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      results[i] = has(i) ? eights_[i].apply(loaded[i], factor) : Eight{};
  }

  // Writes keys or values by `put(column, bytes)`, in the cache's type.
  JAXGGML_FN void narrow(const Chunks& chunks, auto put) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const auto word = [&](int j) {
        return pair_of<Shape::kFactors>(chunks[i][2 * j], chunks[i][2 * j + 1]);
      };
      if (has(i)) put(column_of(i), uint4{word(0), word(1), word(2), word(3)});
    }
  }

  JAXGGML_FN uint8_t* cache_row(int32_t cell, uint32_t head) const {
    return heads_.rows.out + 2 * (int64_t{cell} * heads_.count + head) * columns_;
  }

 private:
  JAXGGML_FN uint32_t loaded_column(int i) const { return has(i) ? column_of(i) : 0; }

  const Heads& heads_;
  const uint32_t columns_;
  const uint64_t row_;
  const InputFloats x_;
  TurnedEight eights_[kChunks];
};

// A warp writes one cache head of each token whose bit is set.
template <class Shape>
JAXGGML_FN void store_tokens(const RopeStore& store, uint32_t tokens, uint32_t head) {
  ptx::wait_for_previous_kernel();
#pragma unroll 1
  for (; tokens; tokens &= tokens - 1) {
    const uint32_t token = __ffs(tokens) - 1;
#pragma unroll 1
    for (int kind = RopeStore::kKeys; kind <= RopeStore::kValues; ++kind) {
      const NewHead<Shape> own(store.heads[kind], token, head);
      uint8_t* to = own.cache_row(store.cell_of(token, store.heads[kind].pages), head);
      typename NewHead<Shape>::Chunks chunks;
      own.compute(chunks);
      own.narrow(chunks, [&](uint32_t column, uint4 bytes) {
        *reinterpret_cast<uint4*>(to + 2 * column) = bytes;
      });
    }
  }
  __syncwarp();
}

}  // namespace jaxggml::cuda
