// Groups jobs into tiles by expert, for the small-batch kernel. Each thread block does this for
// itself, which is quicker than a separate kernel. All blocks must agree on which jobs a tile has,
// but not on their order.
#pragma once

#include "cuda/matmul/small_batch/pass.h"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {

class ExpertTiles {
 public:
  // All threads of the block take part.
  JAXGGML_FN ExpertTiles(const SmallBatchPass& pass, uint8_t* shared)
      : pass_(pass), tables_(reinterpret_cast<uint32_t*>(shared + pass.tables_offset)) {
    count_jobs();
    list_tiles();
  }

  // Slices are equal parts of the row groups, numbered through all tiles. Calls `run(range, again)`
  // for each tile that the slice touches.
  JAXGGML_FN void for_each_range(uint32_t slice, auto run) const {
    const auto [each, spare] = pass_.slices.divmod(ptx::uniform(count_) * pass_.tile_groups.count);
    const auto start_of = [&](uint32_t i) {
      return i * each + pass_.slices.divmod(i * spare).quotient;
    };
    const uint32_t end = start_of(slice + 1);
    bool again = false;
#pragma unroll 1
    for (uint32_t at = start_of(slice); at < end;) {
      const auto [tile, first_group] = pass_.tile_groups.divmod(at);
      const uint32_t end_group = min(first_group + (end - at), pass_.row_groups);
      at += pass_.tile_groups.count - first_group;
      if (first_group >= end_group) continue;
      run(range_of(tile, first_group, end_group), again);
      again = true;
    }
  }

  // The thread blocks take turns at the jobs that have no matrix.
  JAXGGML_FN void zero_unrouted_rows() const {
    const Product& product = pass_.product;
#pragma unroll 1
    for (uint32_t job = blockIdx.x; job < product.jobs; job += gridDim.x) {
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

  // See small_batch_table_bytes.
  JAXGGML_FN uint32_t* warp_totals() const { return tables_; }
  JAXGGML_FN uint32_t* ids() const { return warp_totals() + kSmallBatchMostWarps; }
  JAXGGML_FN uint32_t* tiles() const { return ids() + padded_jobs(); }
  JAXGGML_FN uint32_t* jobs_of_matrices() const { return tiles() + padded_jobs(); }
  JAXGGML_FN uint16_t* first_comers() const {
    return reinterpret_cast<uint16_t*>(jobs_of_matrices() + matrices());
  }

  JAXGGML_FN SmallBatchRange range_of(uint32_t tile, uint32_t first_group,
                                      uint32_t end_group) const {
    const uint32_t listed = ptx::uniform(tiles()[tile]), matrix = listed & 0xFFFF,
                   skipped = listed >> 16;
    const uint32_t jobs = ptx::uniform(jobs_of_matrices()[matrix]);
    const uint32_t tokens = min(kSmallBatchTokens, jobs - skipped);
    const uint16_t* members = jobs <= kSmallBatchTokens
                                  ? first_comers() + matrix * kSmallBatchTokens
                                  : members_in_order(matrix, skipped);
    const uint32_t job = members[min(threadIdx.x % kSmallBatchTokens, tokens - 1)];
    return {matrix, tokens, job, job, first_group, end_group};
  }

  // For a matrix with several tiles: its jobs after the first `skipped`, in the warp's own table.
  JAXGGML_FN const uint16_t* members_in_order(uint32_t matrix, uint32_t skipped) const {
    uint16_t* const members = first_comers() + (matrices() + threadIdx.x / 32) * kSmallBatchTokens;
    const uint32_t lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll 1
    for (uint32_t first = 0, seen = -skipped; first < pass_.product.jobs; first += 32) {
      const bool belongs = ids()[first + lane] == matrix;
      const uint32_t peers = __ballot_sync(~0u, belongs);
      const uint32_t rank = seen + __popc(peers & ((1u << lane) - 1));
      if (belongs && rank < kSmallBatchTokens) members[rank] = first + lane;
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
      const uint32_t rank =
          id < matrices() ? atomicAdd(jobs_of_matrices() + id, 1) : kSmallBatchTokens;
      if (rank < kSmallBatchTokens) first_comers()[id * kSmallBatchTokens + rank] = job;
    }
    __syncthreads();
  }

  // A tile is listed as its matrix, and above that the matrix's jobs in earlier tiles.
  JAXGGML_FN void list_tiles() {
#pragma unroll 1
    for (uint32_t first = 0; first < matrices(); first += blockDim.x) {
      const uint32_t matrix = first + threadIdx.x;
      const uint32_t jobs = matrix < matrices() ? jobs_of_matrices()[matrix] : 0;
      uint32_t tile = scan(ceil_div<uint32_t>(jobs, kSmallBatchTokens), count_, warp_totals());
#pragma unroll 1
      for (uint32_t job = 0; job < jobs; job += kSmallBatchTokens)
        tiles()[tile++] = matrix | job << 16;
      __syncthreads();
    }
  }

  const SmallBatchPass& pass_;
  uint32_t* const tables_;
  uint32_t count_ = 0;
};

}  // namespace jaxggml::cuda
