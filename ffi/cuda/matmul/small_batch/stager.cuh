// Brings a task's activations into shared memory. With a fused norm it stages them times the gains,
// and the finish kernel applies the rest of the norm, which is one factor for each token.
#pragma once

#include "cuda/floats.cuh"
#include "cuda/matmul/small_batch/operands.cuh"
#include "cuda/ptx.cuh"
#include "cuda/registers.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {

struct Task {
  uint32_t matrix, split, tokens;
  uint32_t job;  // Of token `lane % kWidth`. If there is none, it is the last token's.
};

// A warp takes whole tokens, and each lane eight columns of every span.
template <int kWidth>
class TaskStager {
  static constexpr uint32_t kAtOnce = kWidth / kSmallBatchMostWarps;

 public:
  JAXGGML_FN TaskStager(const Product& product, const SmallBatchPart& part, const Task& task)
      : product_(product),
        task_(task),
        first_(task.split * part.split_columns),
        columns_(min(part.split_columns, part.stack.columns - first_)) {
    if (!product.norm.gain.data) return;
    product.norm.gain.specialize([&](InputFloats gain) {
#pragma unroll
      for (int span = 0; span < kSplitSpans; ++span)
        gains_[span] = load_floats<8>(gain, column_of(span));
    });
  }

  // `squares` may be null. `again` says whether other warps may still be reading the last task's.
  JAXGGML_FN void run(uint32_t warp, uint8_t* staged, float* squares, bool again) const {
    const uint32_t warps = blockDim.x / 32;
    if (again) __syncthreads();
    visit_float_type(product_.x.type, [&]<class T>(T) JAXGGML_INLINE {
#pragma unroll 1
      for (uint32_t first = warp; first < task_.tokens; first += kAtOnce * warps) {
        Values<T, 8> loaded[kAtOnce][kSplitSpans];
        uint32_t jobs[kAtOnce];
#pragma unroll
        for (uint32_t i = 0; i < kAtOnce; ++i) {
          jobs[i] = __shfl_sync(~0u, task_.job, first + i * warps);
          const T* row = static_cast<const T*>(product_.x.data) +
                         uint64_t{product_.input_of(jobs[i])} * uint32_t(product_.up.columns);
#pragma unroll
          for (int span = 0; span < kSplitSpans; ++span)
            loaded[i][span] = *reinterpret_cast<const Values<T, 8>*>(row + column_of(span));
        }
#pragma unroll
        for (uint32_t i = 0; i < kAtOnce; ++i) {
          const uint32_t token = first + i * warps;
          if (token >= task_.tokens) break;
          uint8_t* const to = staged + token * kStagedTokenBytes;
          if (!product_.norm.gain.data) {
            store(to, [&](int span, int j) { return loaded[i][span].bfloat_word(j); });
            continue;
          }
          const auto gained = [&](int span, int j) { return loaded[i][span][j] * gains_[span][j]; };
          store(to, [&](int span, int j) {
            return bfloat_pair(gained(span, 2 * j), gained(span, 2 * j + 1));
          });
          if (!squares) continue;
          const float total = sum_of_lanes(squares_of(loaded[i]));
          if (threadIdx.x % 32 == 0) squares[jobs[i]] = total;
        }
      }
    });
  }

 private:
  JAXGGML_FN static uint32_t in_split(int span) {
    return span * kSpanValues + threadIdx.x % 32 * 8;
  }

  // Past the end, a lane repeats the split's first columns.
  JAXGGML_FN uint32_t column_of(int span) const {
    return first_ + (in_split(span) < columns_ ? in_split(span) : 0);
  }

  // `word(span, i)` gives a pair of the lane's columns.
  JAXGGML_FN void store(uint8_t* token, auto word) const {
#pragma unroll
    for (int span = 0; span < kSplitSpans; ++span) {
      const auto own = [&](int i) { return in_split(span) < columns_ ? word(span, i) : 0; };
      *reinterpret_cast<uint4*>(token + span * kStagedSpanBytes + threadIdx.x % 32 * 16) = {
          own(0), own(1), own(2), own(3)};
    }
  }

  template <class T>
  JAXGGML_FN float squares_of(const Values<T, 8> (&x)[kSplitSpans]) const {
    float total = 0;
#pragma unroll
    for (int span = 0; span < kSplitSpans; ++span) {
      const float own = dot_of(x[span], x[span]);
      total += in_split(span) < columns_ ? own : 0;
    }
    return total;
  }

  const Product& product_;
  const Task& task_;
  const uint32_t first_, columns_;
  Values<float, 8> gains_[kSplitSpans];
};

}  // namespace jaxggml::cuda
