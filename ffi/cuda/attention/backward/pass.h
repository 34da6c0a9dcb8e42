// The contract between the kernels of attention's backward pass and the code that launches them.
//
// With the weights P = exp(logits - logsumexp), and delta = rowsum(d_out * out) - d_logsumexp:
//
//   dv = Pᵀ d_out     dS = P * (d_out vᵀ - delta)     dq = scale dS k     dk = scale dSᵀ q
//
// Each result is summed by one thread block in a fixed order, so it is the same in every run. The
// price is that both sides compute P and dS.
//
//   side  Either the queries with d_out, or the keys with the values.
//   tile  The rows of one side whose gradients a thread block sums.
//   step  The rows of the other side that it multiplies them by at a time.
#pragma once

#include <cuda_runtime_api.h>

#include "core/attention.h"
#include "cuda/panel.h"
#include "cuda/ring.h"

namespace jaxggml::cuda {

inline constexpr uint32_t kMostBackwardColumns = 256;
inline constexpr uint32_t kBackwardRowMultiple = 128;  // Every tile and every step divides it.

// Both matrices of a side in bfloat16, each as [sequences][heads][panels][rows][128 bytes]. They
// are padded with zeros, which also stand for whatever is not finite.
struct PackedSide {
  uint8_t* matrices[2];
  uint32_t sequences;  // Ragged tokens count as one.
  FastDivisor heads, rows;
  uint32_t panels;

  constexpr uint64_t all_rows() const { return uint64_t{sequences} * heads.count * rows.count; }

  JAXGGML_FN uint64_t first_row(uint32_t sequence, uint32_t head) const {
    return uint64_t{sequence * heads.count + head} * rows.count;
  }

  JAXGGML_FN uint8_t* at(int matrix, uint64_t first_row, uint32_t panel, uint32_t row) const {
    return matrices[matrix] + (first_row * panels + panel * rows.count + row) * kPanelRowBytes;
  }
};

struct BackwardPass {
  Attention attention;  // Its `out` and `logsumexp` are operands here.
  InputFloats k, v, d_out;
  const float* d_logsumexp;  // Optional.
  OutputFloats dq, dk, dv;

  PackedSide queries, keys;
  float *bases, *deltas;  // For each packed query. A base is its logsumexp, in base 2.

  // So many thread blocks share the query heads of a tile of keys. If there are several, they
  // write float32[cells, cache heads, splits, columns], which a last kernel adds up.
  uint32_t splits;
  OutputFloats key_sums, value_sums;

  uint32_t key_blocks;  // The thread blocks that cover the keys once.
  // In shared memory, which starts with the tile. The rings are those of a tile of each side.
  RingShape query_ring, key_ring;
  uint32_t statistics, barriers;
};

struct BackwardKernel {
  const void* function;
  int threads;
  uint32_t tile_rows;
  uint32_t query_step, key_step;  // For a tile of each side.
  uint32_t key_rounds;            // 2 if dk and dv have thread blocks of their own.
};

// For heads that are padded to 64, 128 or 256 columns.
BackwardKernel backward_kernel(uint32_t columns, bool wgmma);

void pack_sides(const BackwardPass& pass, bool early, cudaStream_t stream);
void add_splits(const BackwardPass& pass, cudaStream_t stream);

}  // namespace jaxggml::cuda
