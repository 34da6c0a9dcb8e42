// The thin kernel's tiles of tokens. With ids, each thread block groups the jobs for itself, which
// is quicker than a kernel before it. All must agree on which jobs a tile has, but not on their
// order.
#pragma once

#include "cuda/matmul/thin.h"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {

class ThinTiles {
 public:
  // All threads of the block take part.
  JAXGGML_FN ThinTiles(const ThinPass& pass, uint8_t* shared)
      : pass_(pass), tables_(reinterpret_cast<uint32_t*>(shared + pass.tables_offset)) {
    if (pass.product.ids) {
      count_jobs();
      list_tiles();
    } else {
      count_ = pass.tiles.count;
    }
  }

  JAXGGML_FN uint32_t count() const { return count_; }

  JAXGGML_FN void describe(uint32_t i, ThinWork& work) const {
    const uint32_t token = threadIdx.x % kThinTokens;
    if (!pass_.product.ids) {
      const TokenTile tile = pass_.tiles.in_order(i);
      work.matrix = tile.matrix, work.tokens = tile.tokens;
      work.job = tile.first_job + min(token, tile.tokens - 1);
      work.sums_row = tile.first_slot + token;
      return;
    }
    const uint32_t listed = ptx::uniform(tiles()[i]), skipped = listed >> 16;
    work.matrix = listed & 0xFFFF;
    const uint32_t jobs = ptx::uniform(jobs_of_matrices()[work.matrix]);
    work.tokens = min(kThinTokens, jobs - skipped);
    const uint16_t* members = jobs <= kThinTokens ? first_comers() + work.matrix * kThinTokens
                                                  : members_in_order(work.matrix, skipped);
    work.job = work.sums_row = members[min(token, work.tokens - 1)];
  }

  // The thread blocks take turns at the jobs that have no matrix.
  JAXGGML_FN void zero_unrouted_rows() const {
    const Product& product = pass_.product;
#pragma unroll 1
    for (uint32_t job = blockIdx.x; product.ids && job < product.jobs; job += gridDim.x) {
      if (ids()[job] < matrices()) continue;
#pragma unroll 1
      for (uint32_t row = threadIdx.x; row < product.up.rows; row += blockDim.x) {
        product.out.store(uint64_t{job} * product.up.rows + row, 0);
      }
    }
  }

 private:
  JAXGGML_FN uint32_t matrices() const { return pass_.product.up.count; }
  JAXGGML_FN uint32_t padded_jobs() const { return round_up(pass_.product.jobs, 32u); }

  // See thin_table_bytes.
  JAXGGML_FN uint32_t* warp_totals() const { return tables_; }
  JAXGGML_FN uint32_t* ids() const { return warp_totals() + kThinMostWarps; }
  JAXGGML_FN uint32_t* tiles() const { return ids() + padded_jobs(); }
  JAXGGML_FN uint32_t* jobs_of_matrices() const { return tiles() + padded_jobs(); }
  JAXGGML_FN uint16_t* first_comers() const {
    return reinterpret_cast<uint16_t*>(jobs_of_matrices() + matrices());
  }

  // For a matrix with several tiles: its jobs after the first `skipped`, in the warp's own table.
  JAXGGML_FN const uint16_t* members_in_order(uint32_t matrix, uint32_t skipped) const {
    uint16_t* const members = first_comers() + (matrices() + threadIdx.x / 32) * kThinTokens;
    const uint32_t lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll 1
    for (uint32_t first = 0, seen = -skipped; first < pass_.product.jobs; first += 32) {
      const bool belongs = ids()[first + lane] == matrix;
      const uint32_t peers = __ballot_sync(~0u, belongs);
      const uint32_t rank = seen + __popc(peers & ((1u << lane) - 1));
      if (belongs && rank < kThinTokens) members[rank] = first + lane;
      seen += __popc(peers);
    }
    __syncwarp();
    return members;
  }

  JAXGGML_FN void count_jobs() const {
    const auto id_of = [&](uint32_t job) -> uint32_t {
      return job < pass_.product.jobs ? pass_.product.ids[job] : -1;
    };
    uint32_t id = id_of(threadIdx.x);
#pragma unroll 1
    for (uint32_t i = threadIdx.x; i < matrices(); i += blockDim.x) jobs_of_matrices()[i] = 0;
    __syncthreads();
#pragma unroll 1
    for (uint32_t job = threadIdx.x; job < padded_jobs(); id = id_of(job += blockDim.x)) {
      ids()[job] = id;
      const uint32_t rank = id < matrices() ? atomicAdd(jobs_of_matrices() + id, 1) : kThinTokens;
      if (rank < kThinTokens) first_comers()[id * kThinTokens + rank] = job;
    }
    __syncthreads();
  }

  // A tile is listed as its matrix, and above that the matrix's jobs in earlier tiles.
  JAXGGML_FN void list_tiles() {
#pragma unroll 1
    for (uint32_t first = 0; first < matrices(); first += blockDim.x) {
      const uint32_t matrix = first + threadIdx.x;
      const uint32_t jobs = matrix < matrices() ? jobs_of_matrices()[matrix] : 0;
      uint32_t tile = scan(ceil_div<uint32_t>(jobs, kThinTokens), count_, warp_totals());
#pragma unroll 1
      for (uint32_t job = 0; job < jobs; job += kThinTokens) tiles()[tile++] = matrix | job << 16;
      __syncthreads();
    }
  }

  const ThinPass& pass_;
  uint32_t* const tables_;
  uint32_t count_ = 0;
};

}  // namespace jaxggml::cuda
