// Groups jobs into tiles by expert, for the small-batch kernel. Each thread block does this for
// itself, which is quicker than a separate kernel. All blocks must agree on which jobs a tile has,
// but not on their order.
#pragma once

#include "cuda/matmul/small_batch/stager.cuh"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {

template <int kWidth>
class ExpertTiles {
 public:
  JAXGGML_FN ExpertTiles(const SmallBatchPass& pass, uint8_t* shared)
      : pass_(pass), tables_(reinterpret_cast<uint32_t*>(shared + pass.tables_offset)) {}

  // All threads of the block take part. It gives the count of tiles.
  JAXGGML_FN uint32_t group() const {
    count_jobs();
    return ptx::uniform(list_tiles());
  }

  JAXGGML_FN uint32_t matrix_of(uint32_t tile) const {
    return ptx::uniform(tiles()[tile]) & 0xFFFF;
  }

  JAXGGML_FN Task task_of(uint32_t tile, uint32_t split) const {
    const uint32_t listed = ptx::uniform(tiles()[tile]), matrix = listed & 0xFFFF,
                   skipped = listed >> 16;
    const uint32_t jobs = ptx::uniform(jobs_of_matrices()[matrix]);
    const uint32_t tokens = min(kWidth, jobs - skipped);
    const uint16_t* members =
        jobs <= kWidth ? first_comers() + matrix * kWidth : members_in_order(matrix, skipped);
    return {matrix, split, tokens, members[min(threadIdx.x % kWidth, tokens - 1)]};
  }

 private:
  JAXGGML_FN uint32_t matrices() const { return pass_.product.up.count; }
  JAXGGML_FN uint32_t padded_jobs() const { return round_up(pass_.product.jobs, 32u); }

  // See expert_table_bytes.
  JAXGGML_FN uint32_t* warp_totals() const { return tables_; }
  JAXGGML_FN uint32_t* ids() const { return warp_totals() + kSmallBatchMostWarps; }
  JAXGGML_FN uint32_t* tiles() const { return ids() + padded_jobs(); }
  JAXGGML_FN uint32_t* jobs_of_matrices() const { return tiles() + padded_jobs(); }
  JAXGGML_FN uint16_t* first_comers() const {
    return reinterpret_cast<uint16_t*>(jobs_of_matrices() + matrices());
  }

  // For a matrix with several tiles: its jobs after the first `skipped`, in the warp's own table.
  JAXGGML_FN const uint16_t* members_in_order(uint32_t matrix, uint32_t skipped) const {
    uint16_t* const members = first_comers() + (matrices() + threadIdx.x / 32) * kWidth;
    const uint32_t lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll 1
    for (uint32_t first = 0, seen = -skipped; first < pass_.product.jobs; first += 32) {
      const bool belongs = ids()[first + lane] == matrix;
      const uint32_t peers = __ballot_sync(~0u, belongs);
      const uint32_t rank = seen + __popc(peers & ((1u << lane) - 1));
      if (belongs && rank < kWidth) members[rank] = first + lane;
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
      const uint32_t rank = id < matrices() ? atomicAdd(jobs_of_matrices() + id, 1) : kWidth;
      if (rank < kWidth) first_comers()[id * kWidth + rank] = job;
    }
    __syncthreads();
  }

  // A tile is listed as its matrix, and above that the matrix's jobs in earlier tiles.
  JAXGGML_FN uint32_t list_tiles() const {
    uint32_t count = 0;
#pragma unroll 1
    for (uint32_t first = 0; first < matrices(); first += blockDim.x) {
      const uint32_t matrix = first + threadIdx.x;
      const uint32_t jobs = matrix < matrices() ? jobs_of_matrices()[matrix] : 0;
      uint32_t tile = scan(ceil_div<uint32_t>(jobs, kWidth), count, warp_totals());
#pragma unroll 1
      for (uint32_t job = 0; job < jobs; job += kWidth) tiles()[tile++] = matrix | job << 16;
      __syncthreads();
    }
    return count;
  }

  const SmallBatchPass& pass_;
  uint32_t* const tables_;
};

}  // namespace jaxggml::cuda
