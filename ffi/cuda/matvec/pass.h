// The contract between the matvec kernel and the host code that plans its launches.
//
//   span   The part of a row that one lane multiplies at a time: 256 values in blocks, or 128 bytes
//          of floats.
//   pair   Two rows that are multiplied side by side: one from each half of the matrix.
//   band   Consecutive pairs. The thread blocks take turns at the bands, so that together they read
//          from few pages of memory at a time.
//   slice  The bands of one thread block.
//   tile   What one warp fetches at a time: 16 consecutive spans from each half of a band, wherever
//          their rows end. So any format streams at full width, and any length of row fills the
//          lanes.
//   batch  The jobs that a thread block multiplies together: up to four tokens of one matrix.
//   pass   One product's part of a launch. It covers all columns, unless their activations overflow
//          shared memory.
//
// The order of a row's sum follows from the format and the row's length alone.
#pragma once

#include "core/problems.h"
#include "cuda/codebook.h"
#include "cuda/joint.h"
#include "cuda/queue.h"

namespace jaxggml::cuda {

inline constexpr int kMatvecMostWarps = 16;
inline constexpr int kMostMatvecTokens = 4;

// As few as it can do with, so that the next kernel can start beside it if that is a small one. The
// rounder always can.
constexpr int matvec_registers(int tokens) { return tokens == 1 ? 96 : 120; }
inline constexpr int kRounderRegisters = 32;

inline constexpr int kFloatSpanBytes = 128;
inline constexpr int kHalfTileSpans = 16;
inline constexpr int kSumsAtOnce = 4;  // Of a row, in the epilogue.

// A warp stages this many columns of a token at a time.
inline constexpr int kStagedColumns = 256;
inline constexpr int kRounderWarps = 4;

// On every card, one token's activations of this many columns fit shared memory.
inline constexpr int kOnePassColumns = 8192;

// A span of activations, rounded to 8 bits by run. Every block format reads this same form.
struct alignas(16) RoundedSpan {
  uint32_t codes[8][8];
  float scales[8];
  float half_sums[2][8];  // Of the codes in each half of a run,
  float sums[8];          // and in all of it.
  uint32_t padding[4];    // An odd count of vectors keeps lanes on different banks.
};

// The start of shared memory. The staged tokens follow, then the codebooks, the spans' sums, and a
// slot for each warp.
struct alignas(128) MatvecHead {
  uint64_t barriers[kMatvecMostWarps];
  float norm_factors[kMostMatvecTokens];
  Residual::Bits residuals[32 * kMatvecMostWarps];  // Of each thread's first result.
};

// Up's weights or the gate's.
struct MatvecWeights {
  const uint8_t* data;
  uint32_t first_byte;  // Of the pass's first column.
  uint32_t row_bytes;
  uint32_t span_bytes;
  int32_t type;
  uint32_t is_gate;
  SharedCodebook codebook;
};

// The next product's weights, of which each warp brings a stretch to the L2 cache.
struct Lookahead {
  const uint8_t* data;
  uint32_t pitch;
  uint32_t bytes;  // May be zero.
};

// Whatever the host can work out is here, because a small product's time is nearly all latency.
struct MatvecPass {
  FastDivisor batches;
  FastDivisor set_batches;
  uint32_t tokens;  // Of a whole batch.

  uint32_t second_half;  // From a pair's first row to its second.
  FastDivisor band_pairs;
  FastDivisor band_tiles;  // A band is whole tiles, unless it is its slice's only one.
  uint32_t skipped_pairs;  // Between two bands of a slice.
  uint32_t slice_pairs;
  uint32_t long_slices;    // The first so many have one more band,
  uint32_t last_slice;     // and the one with the last band
  uint32_t missing_pairs;  // lacks so many pairs.

  uint32_t first_column;
  uint32_t columns;
  uint32_t
      vector_columns;  // The same, if the kernel stages them itself and can load them as vectors.
  uint32_t span_log2;
  uint32_t spans;         // Of a row.
  uint32_t fold_log2;     // Lanes add the sums of so many neighbouring spans,
  FastDivisor row_spans;  // so a row is padded to a multiple of that.
  uint32_t row_sums;      // What is left of them.

  uint32_t token_bytes;      // Staged: the spans, then for a norm the squares' sums by eight.
  uint32_t squares_offset;   // Within those.
  uint32_t sums_offsets[2];  // Up's and the gate's: [halves][rows][folded spans][tokens].
  uint32_t slots_offset;
  uint32_t ranking_offset;  // Unless it is 0, each thread block finds its own id by the `routing`.
  uint32_t half_slot_bytes;
  uint32_t warps_ahead;  // Those that fetch before the wait for the previous kernel.
  bool is_rounded;       // Otherwise the activations are staged as float32.
  bool has_norm;
  bool has_glu;
  bool has_terms;  // A scale or a bias.
  bool has_other_passes;
  Start start;

  // The TMA moves whole chunks of 16 bytes, so it must not round up if a buffer ends within one.
  bool ends_in_chunk;

  uint32_t matrices;
  uint32_t codebooks;  // The first so many matrices may have one to copy.
  MatvecWeights weights[2];
  Lookahead lookahead;
  uint8_t* staged;  // Null, or each job's staged activations, which an earlier kernel makes.

  // For products that take several passes: up's and the gate's. Each is null or float32[jobs,
  // rows].
  const float* earlier_sums[2];
  float* sums_out[2];  // They take the plain sums, because another pass follows.

  Product product;
};

struct MatvecPasses {
  uint32_t first_blocks[kMostJoinedProducts];
  MatvecPass passes[kMostJoinedProducts];
  Routing routing;
};

// Defined by kernel.cu.in. Each takes a MatvecPasses, in any formats. The exact one is for blocks
// whose activations stay float32. The bulk one needs Hopper's TMA.
template <int kTokens, bool kExact>
const void* matvec_kernel(bool bulk);

// Stages all the activations of a MatvecPass once, for its thread blocks to copy.
const void* rounder_kernel();

}  // namespace jaxggml::cuda
