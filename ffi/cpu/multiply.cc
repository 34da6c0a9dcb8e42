// mul_mat and mul_mat_id on CPU. Jobs that share a matrix are batched, and a task takes a few rows
// through one batch, so that each row is read from memory once per batch.
#include <algorithm>
#include <memory>
#include <numeric>
#include <span>
#include <vector>

#include "cpu/operations.h"

namespace jaxggml::cpu {
namespace {

// Few enough that a batch's activations stay in the L2 cache.
constexpr int kBatchJobs = 32;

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
      : columns_(product.up.columns) {
    const int64_t rows = product.input_of(product.jobs - 1) + 1;
    const bool widen = product.x.type != FloatType::kF32 || product.norm.gain.data;
    if (!widen) floats_ = static_cast<const float*>(product.x.data);
    if (!widen && !as_rounded) return;

    // Floats that are only on their way to being rounded need one row per thread.
    const int64_t widened_rows = as_floats ? rows : workers.threads_for(rows * columns_);
    if (widen) widened_.reset(new float[widened_rows * columns_]);
    if (widen) floats_ = widened_.get();
    if (as_rounded) rounded_.reset(new RoundedRun[rows * columns_ / 32]);
    workers.for_each(rows, columns_, [&, x = product.x](int64_t row, int thread) {
      const int64_t at = (widen && !as_floats ? thread : row) * columns_;
      if (product.norm.gain.data) {
        normalize_row(x.from(row * columns_), product.norm, columns_, {&widened_[at]});
      } else if (widen) {
        for (int64_t i = 0; i < columns_; ++i) widened_[at + i] = x[row * columns_ + i];
      }
      if (as_rounded) kernels.round(floats_ + at, columns_, &rounded_[row * columns_ / 32]);
    });
  }

  const float* floats(int64_t row) const { return floats_ + row * columns_; }
  const RoundedRun* rounded(int64_t row) const { return &rounded_[row * columns_ / 32]; }

 private:
  int64_t columns_;
  const float* floats_ = nullptr;
  std::unique_ptr<float[]> widened_;
  std::unique_ptr<RoundedRun[]> rounded_;
};

// A stack with the kernels that multiply it.
struct Operand {
  const Stack& stack;
  FormatKernels format;
  bool rounds;

  Operand(const Stack& stack, const Product& product, const Kernels& kernels)
      : stack(stack),
        format(kernels.of_format(stack.type)),
        rounds(format.dot_rounded && !product.exact) {}
};

// Multiplies the rows of one operand by the activations of one batch.
class RowMultiplier {
 public:
  RowMultiplier(const Operand& operand, const Batch& batch, const Product& product,
                const Activations& x, const Kernels& kernels, float* scratch)
      : operand_(operand), batch_(batch), kernels_(kernels), scratch_(scratch) {
    for (size_t i = 0; i < batch.jobs.size(); ++i) {
      const int64_t input = product.input_of(batch.jobs[i]);
      if (operand.rounds) {
        rounded_[i] = x.rounded(input);
      } else {
        floats_[i] = x.floats(input);
      }
    }
  }

  // Writes the row's scaled and biased sum for each job.
  void operator()(int32_t row, float* sums) const {
    const Stack& stack = operand_.stack;
    const uint8_t* blocks = stack.row(batch_.matrix, row);
    const float* tiles = stack.scale.tiles_of_row(batch_.matrix, row);
    if (operand_.rounds) {
      in_tiles(operand_.format.dot_rounded, blocks, rounded_, sums);
    } else if (operand_.format.dot_floats && !tiles) {
      in_tiles(operand_.format.dot_floats, blocks, floats_, sums);
    } else {
      operand_.format.decode(blocks, stack.columns, scratch_);
      for (int32_t i = 0; tiles && i < stack.columns; ++i)
        scratch_[i] *= tiles[i >> kScaleTileLog2];
      in_tiles(kernels_.dot_decoded, reinterpret_cast<const uint8_t*>(scratch_), floats_, sums);
    }
    const RowTerms terms = stack.terms(batch_.matrix, row);
    for (size_t i = 0; i < batch_.jobs.size(); ++i) sums[i] = terms(sums[i]);
  }

 private:
  void in_tiles(auto dot, const uint8_t* row, const auto* x, float* sums) const {
    for (int i = 0, jobs = batch_.jobs.size(); i < jobs; i += kTokenTile) {
      dot(row, operand_.stack.columns, x + i, std::min(kTokenTile, jobs - i), sums + i);
    }
  }

  const Operand& operand_;
  const Batch& batch_;
  const Kernels& kernels_;
  float* scratch_;
  const RoundedRun* rounded_[kBatchJobs];
  const float* floats_[kBatchJobs];
};

}  // namespace

void multiply(const Product& product, const Kernels& kernels, const Workers& workers) {
  const bool gated = product.gate.data;
  const Operand up(product.up, product, kernels);
  const Operand gate(gated ? product.gate : product.up, product, kernels);
  const bool any_floats = !up.rounds || !gate.rounds;
  const Activations x(product, any_floats, up.rounds || gate.rounds, kernels, workers);

  std::vector<uint32_t> jobs(product.jobs);
  std::iota(jobs.begin(), jobs.end(), 0);
  const std::vector<Batch> batches = batch_by_matrix(product, jobs);

  const int64_t rows = product.up.rows, columns = product.up.columns;
  // Whole cache lines of the result, so that threads do not share them.
  const int64_t task_rows = round_up<int64_t>(ceil_div(Workers::kValuesPerTask, columns), 32);
  const int64_t tasks_per_batch = ceil_div(rows, task_rows);
  const int threads = workers.threads_for(product.jobs * rows * columns * (1 + gated));
  std::vector<float> scratch(any_floats ? threads * columns : 0);

  workers.run(batches.size() * tasks_per_batch, threads, [&](int64_t task, int thread) {
    const Batch& batch = batches[task / tasks_per_batch];
    float* decoded = any_floats ? &scratch[thread * columns] : nullptr;
    const RowMultiplier up_row(up, batch, product, x, kernels, decoded);
    const RowMultiplier gate_row(gate, batch, product, x, kernels, decoded);
    const int64_t first = task % tasks_per_batch * task_rows;
    float sums[kBatchJobs] = {}, gate_sums[kBatchJobs];
    for (int64_t row = first; row < std::min(rows, first + task_rows); ++row) {
      if (batch.matrix >= 0) up_row(row, sums);
      if (batch.matrix >= 0 && gated) {
        gate_row(row, gate_sums);
        for (size_t i = 0; i < batch.jobs.size(); ++i) sums[i] = product.glu(gate_sums[i], sums[i]);
      }
      for (size_t i = 0; i < batch.jobs.size(); ++i) {
        const int64_t at = batch.jobs[i] * rows + row;
        product.out.store(at, product.residual.add(product.residual.at(at), sums[i]));
      }
    }
  });
}

}  // namespace jaxggml::cpu
