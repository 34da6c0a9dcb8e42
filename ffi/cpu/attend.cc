// Divides flash_attn among the CPU's threads. A job is some queries of one sequence. If there are
// few jobs, their cache positions are cut into parts too (split-KV). Jobs and parts depend only on
// the problem, so the results are the same for any number of threads.
#include <memory>

#include "cpu/attention_tile.h"
#include "cpu/operations.h"
#include "cpu/single_thread.h"

namespace jaxggml::cpu {
namespace {

// Enough rows that decoding the cache is a small part of the work, yet few enough for the L2 cache.
constexpr uint32_t kMostRows = 144;
// Short tiles wait for memory, which is fastest if a job reads a position's heads together.
constexpr uint32_t kRowsOfShortTiles = 32;
// Jobs are cut into this many tasks, if each then has about this many positions or more.
constexpr int64_t kEnoughTasks = 64;
constexpr int32_t kShortestPart = 2 * kBlockPositions;

// The same rows of neighbouring cache heads, each of which makes a tile. The rows of a cache head
// are its group's queries, token by token.
struct Job {
  uint32_t sequence, first_head, heads, first_row, height;
  Extent extent;

  uint32_t rows() const { return heads * height; }

  Query query(const Attention& a, uint32_t index) const {
    const uint32_t row = first_row + index % height;
    return {sequence, row / a.group(), (first_head + index / height) * a.group() + row % a.group()};
  }

  // What to read of `span` at each step: all heads of some positions, then of the next ones.
  CacheBlock block(const Attention& a, Extent span, int64_t step) const {
    const int32_t start = span.first + step / heads * kBlockPositions;
    return {{start, std::min(span.end - start, kBlockPositions)},
            int64_t{sequence} * a.capacity + start,
            static_cast<int32_t>(first_head + step % heads)};
  }
};

class Plan {
 public:
  explicit Plan(const Attention& a)
      : key_pitch(round_up<int32_t>(a.key_columns, kPitchFloats)),
        value_pitch(round_up<int32_t>(a.value_columns, kPitchFloats)),
        height(even_split_size(a.tokens * a.group(), kMostRows)),
        heads(even_split_size(a.kv_heads, std::max(1u, kRowsOfShortTiles / height))),
        a_(a),
        bands_(ceil_div(a.tokens * a.group(), height)),
        head_sets_(ceil_div(a.kv_heads, heads)) {
    jobs = int64_t{a.sequences} * bands_ * head_sets_;
    int32_t longest = 1;
    for (int64_t index = 0; index < jobs; index += head_sets_) {
      const Extent extent = job(index).extent;
      longest = std::max(longest, extent.end - extent.first);
      work += int64_t{extent.end - extent.first + 1} * a.kv_heads * (height + 1) *
              (key_pitch + value_pitch);
    }
    parts = std::min<int64_t>(ceil_div(kEnoughTasks, jobs), ceil_div(longest, kShortestPart));
  }

  Job job(int64_t index) const {
    const uint32_t sequence = index / head_sets_ / bands_, first_head = index % head_sets_ * heads;
    // The last tokens of a causal prompt see the most, so they start first.
    const uint32_t first_row = (bands_ - 1 - index / head_sets_ % bands_) * height;
    const uint32_t end_row = std::min(first_row + height, a_.tokens * a_.group());
    return {sequence,
            first_head,
            std::min(heads, a_.kv_heads - first_head),
            first_row,
            end_row - first_row,
            a_.window_of(sequence).seen_by(first_row / a_.group(), (end_row - 1) / a_.group())};
  }

  Extent part_of(Extent extent, int32_t part) const {
    const int32_t length = extent.end - extent.first;
    const int32_t each = round_up(ceil_div(length, parts), kBlockPositions);
    return {extent.first + std::min(part * each, length),
            extent.first + std::min((part + 1) * each, length)};
  }

  const int32_t key_pitch, value_pitch;
  const uint32_t height, heads;  // The most that a job has.
  int64_t jobs, work = 0;
  int32_t parts;

 private:
  const Attention& a_;
  const uint32_t bands_, head_sets_;
};

// Equal pieces of uninitialised memory, which share no cache line.
template <class T>
class Pieces {
 public:
  Pieces(int64_t count, int64_t size)
      : lines_each_(ceil_div<int64_t>(size * sizeof(T), sizeof(Line))),
        lines_(new Line[count * lines_each_]) {}

  T* operator[](int64_t piece) { return reinterpret_cast<T*>(&lines_[piece * lines_each_]); }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];
  };

  int64_t lines_each_;
  std::unique_ptr<Line[]> lines_;
};

AttentionRow start_row(const Attention& a, Query query, float* scaled) {
  a.q.from(a.row_of(query) * a.key_columns).specialize([&, scale = a.scale](InputFloats q) {
    for (int64_t i = 0; i < a.key_columns; ++i) scaled[i] = scale * q[i];
  });
  return {a.window_of(query.sequence).seen_by(query.token, query.token),
          a.mask ? a.mask + a.mask_strides.row_of(query) : nullptr,
          a.bias.from(a.bias_strides.row_of(query)),
          int64_t{a.q_offsets[query.sequence]} + query.token, a.slopes[query.head]};
}

// Adds the softmax over further positions, and its weighed values, to `own` and `weighed`.
void merge(Softmax& own, float* weighed, Softmax other, const float* other_weighed, int columns) {
  const float peak = fmaxf(own.peak, other.peak), base = Softmax::base(peak);
  const float kept = expf(own.peak - base), added = expf(other.peak - base);
  own = {peak, kept * own.sum + added * other.sum};
  for (int i = 0; i < columns; ++i) weighed[i] = kept * weighed[i] + added * other_weighed[i];
}

void finish_row(const Attention& a, Query query, Softmax softmax, float* weighed) {
  float factor = softmax.finish(a, query, true);
  if (a.hadamard) {
    hadamard<SingleThread>(weighed, a.value_columns, kValueHadamardWidth);
    factor *= kValueHadamardFactor;
  }
  const OutputFloats out = a.out.from(a.row_of(query) * a.value_columns);
  for (int64_t i = 0; i < a.value_columns; ++i) out.store(i, factor * weighed[i]);
}

}  // namespace

void attend(const Attention& a, const Kernels& kernels, const Workers& workers) {
  const Plan plan(a);
  const int64_t tasks = plan.jobs * plan.parts;
  const int threads = std::min<int64_t>(workers.threads_for(plan.work), tasks);
  const int32_t key_pitch = plan.key_pitch, value_pitch = plan.value_pitch;
  const int32_t most_rows = plan.heads * plan.height;
  const int32_t block_floats = kBlockPositions * std::max(key_pitch, value_pitch);

  // A part's results wait for the other parts'. A whole job's are written out at once.
  const bool split = plan.parts > 1;
  Pieces<AttentionRow> rows(split ? tasks : threads, most_rows);
  Pieces<float> weighed(split ? tasks : threads, most_rows * value_pitch);
  Pieces<float> queries(threads, most_rows * key_pitch);
  Pieces<float> decoded(threads, block_floats), transposed(threads, block_floats);
  Pieces<float> logits(threads, plan.height * kBlockPositions), kept(threads, plan.height);

  const auto finish = [&](const Job& job, uint32_t row, int64_t piece) {
    Softmax softmax = rows[piece][row].softmax;
    float* values = weighed[piece] + row * value_pitch;
    for (int64_t other = piece + plan.jobs; split && other < tasks; other += plan.jobs) {
      merge(softmax, values, rows[other][row].softmax, weighed[other] + row * value_pitch,
            a.value_columns);
    }
    finish_row(a, job.query(a, row), softmax, values);
  };

  const DecodeKernel decode_keys = kernels.of_format(a.k.type).decode;
  const DecodeKernel decode_values = kernels.of_format(a.v.type).decode;
  workers.run(tasks, threads, [&](int64_t task, int thread) {
    const Job job = plan.job(task % plan.jobs);
    const int64_t piece = split ? task : thread;
    std::fill_n(queries[thread], job.rows() * key_pitch, 0);
    std::fill_n(weighed[piece], job.rows() * value_pitch, 0);
    for (uint32_t row = 0; row < job.rows(); ++row) {
      rows[piece][row] = start_row(a, job.query(a, row), queries[thread] + row * key_pitch);
    }
    const Extent span = plan.part_of(job.extent, task / plan.jobs);
    for (int64_t step = 0; job.block(a, span, step).count > 0; ++step) {
      const uint32_t first = step % job.heads * job.height;
      kernels.attend({a, decode_keys, decode_values, static_cast<int32_t>(job.height), key_pitch,
                      value_pitch, rows[piece] + first, queries[thread] + first * key_pitch,
                      weighed[piece] + first * value_pitch, decoded[thread], transposed[thread],
                      logits[thread], kept[thread]},
                     job.block(a, span, step), job.block(a, span, step + 1));
    }
    for (uint32_t row = 0; !split && row < job.rows(); ++row) finish(job, row, piece);
  });
  if (!split) return;
  workers.for_each(plan.jobs * most_rows, plan.parts * value_pitch, [&](int64_t item, int) {
    const Job job = plan.job(item / most_rows);
    if (item % most_rows < job.rows()) finish(job, item % most_rows, item / most_rows);
  });
}

}  // namespace jaxggml::cpu
