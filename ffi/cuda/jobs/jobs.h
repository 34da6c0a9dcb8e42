// Jobs in the order of their experts, for the kernels that train. A job is one token's use of one
// expert, or without ids, one token.
#pragma once

#include "core/problems.h"
#include "cuda/queue.h"
#include "plan/arrays.h"

namespace jaxggml::cuda {

inline constexpr uint32_t kNoJob = UINT32_MAX;

// Some consecutive places in the order, all of one expert.
struct alignas(16) JobRange {
  uint32_t expert, first, count;
};

// Each expert's jobs keep their own order. Ids out of range count as one more expert.
struct SortedJobs {
  bool is_routed;
  const int32_t* ids;
  uint32_t count, experts, tile_jobs;
  // Only if routed.
  uint32_t* jobs;
  JobRange* of_experts;
  JobRange* tiles;  // Some have no jobs.

  // For a step with `ids`, which may be absent, and the labels "T", "used" and "experts".
  static SortedJobs of(const auto& step, uint32_t tile_jobs) {
    require(step.ids || step.size.experts == 1, "several experts need ids");
    return {bool(step.ids), step.ids.template as<const int32_t>(),
            uint32_t(narrow(step.size.T * step.size.used)), uint32_t(narrow(step.size.experts)),
            tile_jobs};
  }

  constexpr uint32_t tile_count() const {
    return is_routed ? count / tile_jobs + experts + 1 : ceil_div(count, tile_jobs);
  }

  size_t workspace_bytes() const {
    const size_t ranges = size_t{tile_count()} + experts + 1;
    return is_routed ? round_up<size_t>(ranges * sizeof(JobRange) + count * sizeof *jobs, 256) : 0;
  }

  JAXGGML_FN JobRange in_order(uint32_t i, uint32_t size) const {
    const uint32_t left = count - i * size;
    return {0, i * size, left < size ? left : size};
  }

  JAXGGML_FN JobRange tile(uint32_t i) const {
    return is_routed ? tiles[i] : in_order(i, tile_jobs);
  }

  JAXGGML_FN uint32_t job_at(const JobRange& range, uint32_t i) const {
    return i >= range.count ? kNoJob : is_routed ? jobs[range.first + i] : range.first + i;
  }
};

// Rows of activations: one for each job, or one for each `sharers` consecutive jobs.
struct JobRows {
  InputFloats values;
  uint32_t columns;
  FastDivisor sharers;

  static JobRows of(const Array& rows, uint32_t jobs) {
    const int32_t columns = narrow(rows.shape.back());
    return {rows.input(), uint32_t(columns), uint32_t(jobs / (rows.count / columns))};
  }

  JAXGGML_FN uint64_t row_of(uint32_t job) const { return sharers.divmod(job).quotient; }
};

// For routed jobs. Points their tables into the workspace, and fills them.
void sort_jobs(SortedJobs& sorted, uint8_t* workspace, const Queue& queue);

}  // namespace jaxggml::cuda
