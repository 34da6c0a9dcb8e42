// mul_mat and mul_mat_id on CPU. Jobs that share a matrix are batched, and a task takes a few bands
// of rows through one batch, so that each row is read from memory once per batch.
#include <algorithm>
#include <cstring>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "cpu/operations.h"
#include "cpu/results.h"

namespace jaxggml::cpu {
namespace {

// Few enough that a batch's activations stay in the L2 cache.
constexpr int kBatchJobs = 128;

// Up to this many tokens, each has the bits that it would have alone.
constexpr uint32_t kMostDotTokens = 8;
// With fewer jobs to a matrix, a panel takes longer to unpack than it saves.
constexpr uint32_t kFewestPanelJobs = 6;

// Enough to even out the threads.
constexpr int64_t kTasksPerThread = 8;

// It follows from the shapes alone, so that no token's bits depend on the experts of another.
bool suits_panels(const Product& product) {
  const uint32_t tokens =
      product.ids ? product.jobs / product.set_size.count : product.set_size.count;
  return tokens > kMostDotTokens && product.jobs / kFewestPanelJobs >= uint32_t(product.up.count);
}

// Jobs that use the same matrix.
struct Batch {
  int32_t matrix;
  std::span<const uint32_t> jobs;
};

// Sorts `jobs` by matrix, and cuts them into batches.
std::vector<Batch> batch_by_matrix(const Product& product, std::vector<uint32_t>& jobs) {
  const auto matrix_of = [&](uint32_t job) { return product.matrix_of(job); };
  if (product.ids) {
    std::sort(jobs.begin(), jobs.end(),
              [&](auto a, auto b) { return matrix_of(a) < matrix_of(b); });
  }
  std::vector<Batch> batches;
  for (size_t first = 0, end = 0; first < jobs.size(); first = end) {
    const int32_t matrix = matrix_of(jobs[first]);
    while (end < jobs.size() && end - first < kBatchJobs && matrix_of(jobs[end]) == matrix) ++end;
    batches.push_back({matrix, std::span(jobs).subspan(first, end - first)});
  }
  return batches;
}

// The activations, in the forms that the product's formats need.
class Activations {
 public:
  Activations(const Product& product, bool as_floats, bool as_rounded, const Kernels& kernels,
              const Workers& workers)
      : columns_(product.up.columns), spans_(ceil_div<int64_t>(columns_, kSpanValues)) {
    const int64_t rows = product.input_of(product.jobs - 1) + 1;
    const bool widen = product.x.type != FloatType::kF32 || product.norm.gain.data;
    if (!widen) floats_ = static_cast<const float*>(product.x.data);
    if (!widen && !as_rounded) return;

    // Floats that are only on their way to being rounded need one row per thread.
    const int64_t row_cost = columns_ * Workers::kFloatCost;
    const int64_t widened_rows = as_floats ? rows : workers.threads_for(rows * row_cost);
    if (widen) widened_.reset(new float[widened_rows * columns_]);
    if (widen) floats_ = widened_.get();
    if (as_rounded) rounded_.reset(new RoundedSpan[rows * spans_]);
    workers.for_each(rows, row_cost, [&, x = product.x](int64_t row, int thread) {
      const int64_t at = (widen && !as_floats ? thread : row) * columns_;
      if (product.norm.gain.data) {
        normalize_row(x.from(row * columns_), product.norm, columns_, {&widened_[at]});
      } else if (widen) {
        x.from(row * columns_).specialize([&](InputFloats values) {
          for (int64_t i = 0; i < columns_; ++i) widened_[at + i] = values[i];
        });
      }
      if (as_rounded) kernels.round(floats_ + at, columns_, &rounded_[row * spans_]);
    });
  }

  const float* floats(int64_t row) const { return floats_ + row * columns_; }
  const RoundedSpan* rounded(int64_t row) const { return &rounded_[row * spans_]; }

 private:
  int64_t columns_, spans_;
  const float* floats_ = nullptr;
  std::unique_ptr<float[]> widened_;
  std::unique_ptr<RoundedSpan[]> rounded_;
};

// A stack with the kernels that multiply it.
struct Operand {
  const Stack& stack;
  FormatKernels format;
  BandKernel<RoundedSpan> by_rounded = nullptr;  // Without it, the activations stay floats.

  Operand(const Stack& stack, const Product& product, const Kernels& kernels)
      : stack(stack), format(kernels.of_format(stack.type)) {
    if (product.exact) return;
    by_rounded = suits_panels(product) ? format.multiply_panels : format.dot_rounded;
  }
};

// Multiplies the bands of one operand by the activations of one batch.
class BandMultiplier {
 public:
  BandMultiplier(const Operand& operand, const Batch& batch, const Product& product,
                 const Activations& x, const Kernels& kernels, float* scratch)
      : operand_(operand), batch_(batch), kernels_(kernels), scratch_(scratch) {
    for (size_t i = 0; i < batch.jobs.size(); ++i) {
      const int64_t input = product.input_of(batch.jobs[i]);
      if (operand.by_rounded) {
        rounded_[i] = x.rounded(input);
      } else {
        floats_[i] = x.floats(input);
      }
    }
  }

  // Writes each job's scaled and biased sums for `rows` rows from `first`.
  void operator()(int32_t first, int rows, BandSums* sums) const {
    const Stack& stack = operand_.stack;
    const int jobs = batch_.jobs.size();
    std::memset(sums, 0, jobs * sizeof *sums);
    if (batch_.matrix < 0) return;

    const Band band{stack.row(batch_.matrix, first), stack.row_bytes, stack.columns, rows};
    if (operand_.by_rounded) {
      operand_.by_rounded(band, rounded_, jobs, sums);
    } else if (operand_.format.dot_floats && !stack.scale.tiles_of_row(batch_.matrix, first)) {
      operand_.format.dot_floats(band, floats_, jobs, sums);
    } else {
      for (int row = 0; row < rows; ++row) multiply_decoded(first, row, sums);
    }
    if (!stack.scale.data && !stack.bias.data) return;
    RowTerms terms[kBandRows];
    for (int row = 0; row < rows; ++row) terms[row] = stack.terms(batch_.matrix, first + row);
    for (int job = 0; job < jobs; ++job) {
      for (int row = 0; row < rows; ++row) sums[job][row] = terms[row](sums[job][row]);
    }
  }

 private:
  void multiply_decoded(int32_t first, int row, BandSums* sums) const {
    const Stack& stack = operand_.stack;
    operand_.format.decode(stack.row(batch_.matrix, first + row), stack.columns, scratch_);
    if (const float* tiles = stack.scale.tiles_of_row(batch_.matrix, first + row)) {
      for (int32_t i = 0; i < stack.columns; ++i) scratch_[i] *= tiles[i >> kScaleTileLog2];
    }
    const Band decoded{reinterpret_cast<const uint8_t*>(scratch_), 0, stack.columns, 1};
    BandSums products[kBatchJobs];
    kernels_.dot_decoded(decoded, floats_, batch_.jobs.size(), products);
    for (size_t job = 0; job < batch_.jobs.size(); ++job) sums[job][row] = products[job][0];
  }

  const Operand& operand_;
  const Batch& batch_;
  const Kernels& kernels_;
  float* scratch_;
  const RoundedSpan* rounded_[kBatchJobs];
  const float* floats_[kBatchJobs];
};

}  // namespace

void multiply(const Product& product, const Kernels& kernels, const Workers& workers) {
  const bool gated = product.gate.data;
  const Operand up(product.up, product, kernels);
  const Operand gate(gated ? product.gate : product.up, product, kernels);
  const bool any_floats = !up.by_rounded || !gate.by_rounded;
  const Activations x(product, any_floats, up.by_rounded || gate.by_rounded, kernels, workers);

  std::vector<uint32_t> jobs(product.jobs);
  std::iota(jobs.begin(), jobs.end(), 0);
  const std::vector<Batch> batches = batch_by_matrix(product, jobs);

  const int64_t rows = product.up.rows, columns = product.up.columns;
  const int threads = workers.threads_for(product.jobs * rows * columns * (1 + gated));
  const int64_t wanted_tasks = ceil_div<int64_t>(threads * kTasksPerThread, batches.size());
  const int64_t task_rows = round_up<int64_t>(ceil_div(rows, wanted_tasks), kBandRows);
  const int64_t tasks_per_batch = ceil_div(rows, task_rows);
  std::vector<float> scratch(any_floats ? threads * columns : 0);

  workers.run(batches.size() * tasks_per_batch, threads, [&](int64_t task, int thread) {
    const Batch& batch = batches[task / tasks_per_batch];
    float* decoded = any_floats ? &scratch[thread * columns] : nullptr;
    const BandMultiplier up_band(up, batch, product, x, kernels, decoded);
    const BandMultiplier gate_band(gate, batch, product, x, kernels, decoded);
    const int64_t start = task % tasks_per_batch * task_rows,
                  end = std::min(rows, start + task_rows);
    alignas(64) BandSums sums[kBatchJobs], gate_sums[kBatchJobs];
    for (int64_t first = start; first < end; first += kBandRows) {
      const int count = std::min<int64_t>(kBandRows, end - first);
      up_band(first, count, sums);
      if (gated) gate_band(first, count, gate_sums);
      for (size_t i = 0; i < batch.jobs.size(); ++i) {
        if (gated && batch.matrix >= 0) kernels.glu(product.glu, gate_sums[i], sums[i]);
        store_results(sums[i], count, product.residual, product.out, batch.jobs[i] * rows + first);
      }
    }
  });
}

}  // namespace jaxggml::cpu
