// The finish kernel. It is all latency, so a thread requests many splits of its rows at once, and a
// thread block keeps to one job, so that all but the rows' addresses are uniform.
#include <algorithm>

#include "cuda/floats.cuh"
#include "cuda/joint.h"
#include "cuda/matmul/finish.h"
#include "cuda/ptx.cuh"
#include "cuda/scan.cuh"

namespace jaxggml::cuda {
namespace {

constexpr int kFewSplits = 4;
constexpr int kFloatsAtOnce = 32;

struct FinishPart : Finishing {
  FastDivisor slot_blocks;
  uint32_t splits;  // The more of up's and the gate's.
  bool has_terms;
};

// The products' thread blocks follow each other in blockIdx.x.
struct Arguments {
  uint32_t first_blocks[kMostJoinedProducts];
  FinishPart parts[kMostJoinedProducts];
};

// Some of the splits of kCount neighbouring sums. Past the last split, it loads that again.
template <int kCount, int kAtOnce>
class Splits {
 public:
  JAXGGML_FN Splits(const PartialSums& sums, uint32_t first, uint32_t at)
      : left_(sums.splits - first) {
#pragma unroll
    for (uint32_t i = 0; i < kAtOnce; ++i) {
      const float* split =
          sums.data + min(first + i, sums.splits - 1) * uint32_t(sums.split_floats);
      loaded_[i] = *reinterpret_cast<const Values<float, kCount>*>(split + at);
    }
  }

  JAXGGML_FN void add_to(float (&totals)[kCount]) const {
#pragma unroll
    for (int i = 0; i < kAtOnce * kCount; ++i) {
      if (i / kCount < left_) totals[i % kCount] += loaded_[i / kCount][i % kCount];
    }
  }

 private:
  const int32_t left_;
  Values<float, kCount> loaded_[kAtOnce];
};

// Lane i has the squares of splits i, i + 32 and so on.
JAXGGML_FN float own_squares(const FinishPart& part, uint32_t job) {
  const uint32_t splits = part.squares ? part.sums[0].splits : 0, lane = threadIdx.x % 32;
  float own = lane < splits ? part.squares[lane * part.product.jobs + job] : 0;
#pragma unroll 1
  for (uint32_t first = 32; first < splits; first += 32)
    own += first + lane < splits ? part.squares[(first + lane) * part.product.jobs + job] : 0;
  return own;
}

// By a whole warp, for kCount neighbouring rows each.
template <int kCount, int kAtOnce, bool kGated>
JAXGGML_FN Values<float, kCount> results_of(const FinishPart& part, uint32_t slot, uint32_t job,
                                            int32_t matrix, uint32_t row, float squares) {
  const Product& product = part.product;
  const uint32_t rows = product.up.rows;
  Residual::Bits residuals[kCount];
  product.residual.values.specialize([&](InputFloats values) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      residuals[i] = Residual{values}.at(uint64_t{job} * rows + row + i);
  });
  float ups[kCount] = {}, gates[kCount] = {};
  uint32_t first = 0;
#pragma unroll 1
  do {
    const Splits<kCount, kAtOnce> up(part.sums[0], first, slot * rows + row);
    if constexpr (kGated)
      Splits<kCount, kAtOnce>(part.sums[1], first, slot * rows + row).add_to(gates);
    up.add_to(ups);
  } while ((first += kAtOnce) < part.splits);

  if (part.squares) {
    const float factor = product.norm.factor(sum_of_lanes(squares), product.up.columns);
#pragma unroll
    for (int i = 0; i < kCount; ++i) ups[i] *= factor, gates[i] *= factor;
  }
  if (part.has_terms) [[unlikely]] {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      ups[i] = product.up.terms(matrix, row + i)(ups[i]);
      if (kGated) gates[i] = product.gate.terms(matrix, row + i)(gates[i]);
    }
  }
  if (kGated) product.glu.apply<kCount>(gates, ups);
  Values<float, kCount> results;
  product.residual.values.specialize([&](InputFloats values) {
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      results.values[i] = Residual{values, product.residual.factor}.add(residuals[i], ups[i]);
  });
  return results;
}

template <int kCount, int kAtOnce, bool kGated>
__global__ void __maxnreg__(kFinishRegisters) finish_sums(const __grid_constant__ Arguments a) {
  ptx::let_next_kernel_start();
  const uint32_t index = part_of(a.first_blocks, blockIdx.x);
  const FinishPart& part = a.parts[index];
  const auto [slot, in_slot] = part.slot_blocks.divmod(blockIdx.x - a.first_blocks[index]);
  const Slot place = part.by_job ? Slot{{.tokens = 1}, 0, slot} : part.tiles.slot(slot);
  const int32_t matrix = part.product.matrix_of(place.job);
  ptx::wait_for_previous_kernel();
  if (!place.exists()) return;

  const uint32_t rows = part.product.up.rows, step = kCount * kFinishThreads;
  const float squares = matrix < 0 ? 0 : own_squares(part, place.job);
#pragma unroll 1
  for (uint32_t first = in_slot * step; first < rows; first += part.slot_blocks.count * step) {
    const uint32_t row = first + kCount * threadIdx.x;
    Values<float, kCount> results{};
    if (matrix >= 0)
      results = results_of<kCount, kAtOnce, kGated>(part, slot, place.job, matrix,
                                                    min(row, rows - kCount), squares);
    if (row < rows)
      store_floats<kCount>(part.product.out, uint64_t{place.job} * rows + row, results);
  }
}

template <int kCount, bool kGated>
const void* kernel_for(uint32_t splits) {
  constexpr int kMost = std::min(kFloatsAtOnce / kCount, 16) >> kGated;
  return reinterpret_cast<const void*>(splits <= kFewSplits
                                           ? finish_sums<kCount, kFewSplits, kGated>
                                           : finish_sums<kCount, kMost, kGated>);
}

template <int kCount>
const void* kernel_for(bool gated, uint32_t splits) {
  return gated ? kernel_for<kCount, true>(splits) : kernel_for<kCount, false>(splits);
}

}  // namespace

void finish(std::span<const Finishing> finishings, uint32_t most_blocks, const Card& card,
            cudaStream_t stream) {
  uint64_t results = 0;
  uint32_t row_bits = 0;
  for (const Finishing& own : finishings) {
    results += uint64_t{own.tiles.slots} * own.product.up.rows, row_bits |= own.product.up.rows;
  }
  // With fewer rows, a thread can load more splits at once.
  const auto is_enough = [&](uint32_t count) {
    uint64_t blocks = 0;
    for (const Finishing& own : finishings)
      blocks += own.tiles.slots * ceil_div<uint64_t>(own.product.up.rows, count * kFinishThreads);
    return blocks <= most_blocks;
  };
  uint32_t count = 1;
  while (count < 4 && row_bits % (2 * count) == 0 && !is_enough(count)) count *= 2;

  Arguments a{};
  std::ranges::fill(a.first_blocks, UINT32_MAX);
  uint32_t blocks = 0, splits = 0;
  for (size_t i = 0; i < finishings.size(); ++i) {
    const Finishing& own = finishings[i];
    const uint64_t rows = own.product.up.rows,
                   whole = ceil_div<uint64_t>(rows, count * kFinishThreads);
    const uint32_t slot_blocks =
        is_enough(count) ? whole : std::clamp<uint64_t>(rows * most_blocks / results, 1, whole);
    a.parts[i] = {own, slot_blocks, std::max(own.sums[0].splits, own.sums[1].splits),
                  own.product.has_terms()};
    a.first_blocks[i] = blocks, blocks += own.tiles.slots * slot_blocks;
    splits = std::max(splits, a.parts[i].splits);
  }
  const bool gated = finishings[0].product.gate.data;
  const void* kernel = count == 1   ? kernel_for<1>(gated, splits)
                       : count == 2 ? kernel_for<2>(gated, splits)
                                    : kernel_for<4>(gated, splits);
  prefer_max_shared_memory(kernel);
  launch(kernel, {.grid = blocks, .threads = kFinishThreads, .early = card.path == Path::kHopper},
         stream, a);
}

}  // namespace jaxggml::cuda
