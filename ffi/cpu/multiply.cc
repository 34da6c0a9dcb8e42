// mul_mat and mul_mat_id on CPU. Jobs that share a matrix are batched, and a task takes a run of
// rows through their batch, so that each row is read from memory once per batch.
#include <algorithm>
#include <memory>
#include <numeric>
#include <tuple>
#include <vector>

#include "cpu/band_multiplier.h"
#include "cpu/operations.h"
#include "cpu/results.h"

namespace jaxggml::cpu {
namespace {

// Enough to even out the threads.
constexpr int64_t kMostTasksPerThread = 8;

// Fills `jobs` in the order of their matrices, and cuts them into batches.
std::vector<Batch> batch_by_matrix(const Product& product, size_t most_jobs,
                                   std::vector<uint32_t>& jobs) {
  jobs.resize(product.jobs);
  std::iota(jobs.begin(), jobs.end(), 0);
  const auto matrix_of = [&](uint32_t job) { return product.matrix_of(job); };
  if (product.ids) {
    std::sort(jobs.begin(), jobs.end(),
              [&](auto a, auto b) { return matrix_of(a) < matrix_of(b); });
  }
  std::vector<Batch> batches;
  for (size_t first = 0, end = 0; first < jobs.size(); first = end) {
    const int32_t matrix = matrix_of(jobs[first]);
    while (end < jobs.size() && end - first < most_jobs && matrix_of(jobs[end]) == matrix) ++end;
    batches.push_back({matrix, std::span(jobs).subspan(first, end - first)});
  }
  return batches;
}

// The unit is one value of a quantized product. With few tokens, floats cost by their bytes.
int64_t cost_of(const Product& product) {
  const Stack& up = product.up;
  const int64_t row_cost = std::max(up.columns, up.row_bytes) * int64_t{product.gate.data ? 2 : 1};
  return row_cost * up.rows * product.jobs;
}

// Smaller batches unpack each panel more often, but let more threads work on a short matrix.
size_t batch_jobs_for(int64_t jobs, int64_t rows, int threads) {
  int64_t most = kBatchJobs;
  const auto bands = [&] { return ceil_div(jobs, most) * ceil_div<int64_t>(rows, kBandRows); };
  while (threads > 1 && most > kBatchJobs / 4 && bands() < 2 * threads) most /= 2;
  return most;
}

// Numbers a product's work as steps. A step multiplies one row, or with panels one band, by a
// batch.
class Steps {
 public:
  Steps(const Product& product, size_t batch_jobs, const Kernels& kernels)
      : product_(product),
        kernels_(kernels),
        up_(product.up, product, kernels),
        gate_(product.gate.data ? product.gate : product.up, product, kernels),
        batches_(batch_by_matrix(product, batch_jobs, jobs_)),
        rows_each_(up_.by_panels ? kBandRows : 1),
        per_batch_(ceil_div<int64_t>(product.up.rows, rows_each_)) {}

  int64_t count() const { return batches_.size() * per_batch_; }
  bool needs_floats() const { return !up_.by_rounded || !gate_.by_rounded; }
  bool needs_rounded() const { return up_.by_rounded || gate_.by_rounded; }

  // Takes those of the steps from `first` to `end` that exist.
  void take(int64_t first, int64_t end, const Activations& x, float* scratch) const {
    end = std::min(end, count());
    for (first = std::max<int64_t>(first, 0); first < end;) {
      const int64_t in_batch = first % per_batch_;
      const int64_t steps = std::min(end - first, per_batch_ - in_batch);
      const int64_t end_row = std::min<int64_t>((in_batch + steps) * rows_each_, product_.up.rows);
      multiply_rows(batches_[first / per_batch_], in_batch * rows_each_, end_row, x, scratch);
      first += steps;
    }
  }

 private:
  void multiply_rows(const Batch& batch, int64_t first, int64_t end, const Activations& x,
                     float* scratch) const {
    const BandMultiplier up_band(up_, batch, product_, x, kernels_, scratch);
    const BandMultiplier gate_band(gate_, batch, product_, x, kernels_, scratch);
    const bool gated = product_.gate.data && batch.matrix >= 0;
    const bool activates = product_.activation != Activation::kNone;
    alignas(64) BandSums sums[kBatchJobs], gate_sums[kBatchJobs];
    for (; first < end; first += kBandRows) {
      const int count = std::min<int64_t>(kBandRows, end - first);
      up_band(first, count, sums);
      if (gated) gate_band(first, count, gate_sums);
      for (size_t i = 0; i < batch.jobs.size(); ++i) {
        if (activates) {
          std::copy_n(sums[i], kBandRows, gate_sums[i]);
          if (product_.activation == Activation::kPlain) std::fill_n(sums[i], kBandRows, 1);
        }
        if (gated || activates) kernels_.glu(product_.glu, gate_sums[i], sums[i]);
        const int64_t at = int64_t{batch.jobs[i]} * product_.up.rows + first;
        store_results(sums[i], count, product_.residual, product_.out, at);
      }
    }
  }

  const Product& product_;
  const Kernels& kernels_;
  Operand up_, gate_;
  std::vector<uint32_t> jobs_;
  std::vector<Batch> batches_;
  int64_t rows_each_, per_batch_;
};

bool share_activations(const Product& a, const Product& b) {
  const auto activations = [](const Product& p) {
    const uint32_t rows = p.input_of(p.jobs - 1) + 1;
    return std::tuple(p.x.data, p.x.type, rows, p.up.columns, p.norm.gain.data, p.norm.epsilon);
  };
  return activations(a) == activations(b);
}

}  // namespace

void multiply(std::span<const Product> products, const Kernels& kernels, const Workers& workers) {
  int64_t cost = 0, rows = 0, steps = 0;
  for (const Product& product : products) cost += cost_of(product), rows += product.up.rows;
  const int threads = workers.threads_for(cost);

  std::vector<Steps> lines;
  lines.reserve(products.size());
  for (const Product& product : products) {
    lines.emplace_back(product, batch_jobs_for(product.jobs, rows, threads), kernels);
    steps += lines.back().count();
  }

  // Neighbours that read the same activations prepare them once.
  std::vector<std::shared_ptr<const Activations>> inputs;
  int64_t scratch_floats = 0;
  for (size_t first = 0, end = 0; first < lines.size(); first = end) {
    bool as_floats = false, as_rounded = false;
    for (; end < lines.size() && share_activations(products[first], products[end]); ++end) {
      as_floats |= lines[end].needs_floats(), as_rounded |= lines[end].needs_rounded();
    }
    inputs.resize(end, std::make_shared<Activations>(products[first], as_floats, as_rounded,
                                                     kernels, workers));
    if (as_floats) scratch_floats = std::max<int64_t>(scratch_floats, products[first].up.columns);
  }
  const std::unique_ptr<float[]> scratch(new float[threads * scratch_floats]);

  const int64_t tasks_per_thread =
      std::clamp<int64_t>(cost / threads / Workers::kValuesPerTask, 1, kMostTasksPerThread);
  const int64_t tasks = std::min(steps, threads * tasks_per_thread);
  workers.run(tasks, threads, [&](int64_t task, int thread) {
    int64_t first = steps * task / tasks, end = steps * (task + 1) / tasks;
    for (size_t i = 0; i < lines.size(); ++i) {
      lines[i].take(first, end, *inputs[i], scratch.get() + thread * scratch_floats);
      first -= lines[i].count(), end -= lines[i].count();
    }
  });
}

}  // namespace jaxggml::cpu
