// Divides flash_attn among the CPU's threads. A job is some queries of one sequence. If there are
// few jobs, their cache positions are cut into parts too (split-KV). Jobs and parts depend only on
// the problem, so the results are the same for any number of threads.
#include <vector>

#include "cpu/attention_tile.h"
#include "cpu/operations.h"
#include "cpu/pieces.h"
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
    return a.query_of(sequence, row / a.group(),
                      (first_head + index / height) * a.group() + row % a.group());
  }
};

// The cells of a block of positions, which serve all heads.
class BlockCells {
 public:
  // Of the block that starts at `start`, which may lie past the `span`.
  void find(const Pages& pages, uint32_t sequence, Extent span, int32_t start) {
    block_ = {{start, std::min(span.end - start, kBlockPositions)}, cells_, false};
    for (int32_t i = 0; i < block_.count; ++i) {
      cells_[i] = pages.cell_of(sequence, start + i);
      block_.has_gaps |= cells_[i] == Pages::kNoCell;
    }
  }

  CacheBlock of_head(uint32_t head) const {
    CacheBlock block = block_;
    block.kv_head = head;
    return block;
  }

 private:
  CacheBlock block_;
  int32_t cells_[kBlockPositions];
};

class Plan {
 public:
  explicit Plan(const Attention& a)
      : key_pitch(round_up<int32_t>(a.key_columns, kPitchFloats)),
        value_pitch(round_up<int32_t>(a.value_columns, kPitchFloats)) {
    for (uint32_t sequence = 0; sequence < a.sequences; ++sequence) add_jobs(a, sequence);
    int32_t longest = 1;
    for (const Job& job : jobs) {
      const int32_t length = job.extent.end - job.extent.first;
      longest = std::max(longest, length);
      most_rows = std::max(most_rows, job.rows()), most_height = std::max(most_height, job.height);
      work += int64_t{length + 1} * job.heads * (job.height + 1) * (key_pitch + value_pitch);
    }
    parts = std::min<int64_t>(ceil_div(kEnoughTasks, std::max<int64_t>(jobs.size(), 1)),
                              ceil_div(longest, kShortestPart));
  }

  Extent part_of(Extent extent, int32_t part) const {
    const int32_t length = extent.end - extent.first;
    const int32_t each = round_up(ceil_div(length, parts), kBlockPositions);
    return {extent.first + std::min(part * each, length),
            extent.first + std::min((part + 1) * each, length)};
  }

  const int32_t key_pitch, value_pitch;
  std::vector<Job> jobs;
  uint32_t most_rows = 0, most_height = 0;
  int64_t work = 0;
  int32_t parts;

 private:
  void add_jobs(const Attention& a, uint32_t sequence) {
    const uint32_t rows = a.tokens_of(sequence) * a.group();
    if (rows == 0) return;
    const uint32_t height = even_split_size(rows, kMostRows);
    const uint32_t heads = even_split_size(a.kv_heads, std::max(1u, kRowsOfShortTiles / height));
    const Window window = a.window_of(sequence);
    // The last tokens of a causal prompt see the most, so they start first.
    for (uint32_t band = ceil_div(rows, height); band-- > 0;) {
      const uint32_t first = band * height, end = std::min(first + height, rows);
      const Extent extent = window.seen_by(first / a.group(), (end - 1) / a.group());
      for (uint32_t head = 0; head < a.kv_heads; head += heads) {
        jobs.push_back(
            {sequence, head, std::min(heads, a.kv_heads - head), first, end - first, extent});
      }
    }
  }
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
  a.out.from(a.row_of(query) * a.value_columns).specialize([&](OutputFloats out) {
    for (int64_t i = 0, count = a.value_columns; i < count; ++i) out.store(i, factor * weighed[i]);
  });
}

// Ragged padding is in no job. Like any query that sees nothing, it gives zeros.
void finish_padding(const Attention& a) {
  float zeros[kMostValueColumns] = {};
  for (uint32_t sequence = 0; sequence < a.sequences; ++sequence) {
    a.layout.for_padding_of(sequence, [&](TokenRange padding) {
      for (uint32_t row = 0; row < padding.count * a.heads; ++row) {
        finish_row(a, {sequence, row / a.heads, row % a.heads, padding.first}, {}, zeros);
      }
    });
  }
}

}  // namespace

void attend(const Attention& a, const Kernels& kernels, const Workers& workers) {
  if (a.ragged) finish_padding(a);
  const Plan plan(a);
  const int64_t jobs = plan.jobs.size(), tasks = jobs * plan.parts;
  const int threads = std::min<int64_t>(workers.threads_for(plan.work), tasks);
  const int32_t key_pitch = plan.key_pitch, value_pitch = plan.value_pitch;
  const int32_t most_rows = plan.most_rows;
  const int32_t block_floats = kBlockPositions * std::max(key_pitch, value_pitch);

  // A part's results wait for the other parts'. A whole job's are written out at once.
  const bool split = plan.parts > 1;
  Pieces<AttentionRow> rows(split ? tasks : threads, most_rows);
  Pieces<float> weighed(split ? tasks : threads, most_rows * value_pitch);
  Pieces<float> queries(threads, most_rows * key_pitch);
  Pieces<float> decoded(threads, block_floats), transposed(threads, block_floats);
  Pieces<float> logits(threads, plan.most_height * kBlockPositions),
      kept(threads, plan.most_height);

  const auto finish = [&](const Job& job, uint32_t row, int64_t piece) {
    Softmax softmax = rows[piece][row].softmax;
    float* values = weighed[piece] + row * value_pitch;
    for (int64_t other = piece + jobs; split && other < tasks; other += jobs) {
      merge(softmax, values, rows[other][row].softmax, weighed[other] + row * value_pitch,
            a.value_columns);
    }
    finish_row(a, job.query(a, row), softmax, values);
  };

  const DecodeKernel decode_keys = kernels.of_format(a.k.type).decode;
  const DecodeKernel decode_values = kernels.of_format(a.v.type).decode;
  workers.run(tasks, threads, [&](int64_t task, int thread) {
    const Job& job = plan.jobs[task % jobs];
    const int64_t piece = split ? task : thread;
    std::fill_n(queries[thread], job.rows() * key_pitch, 0);
    std::fill_n(weighed[piece], job.rows() * value_pitch, 0);
    for (uint32_t row = 0; row < job.rows(); ++row) {
      rows[piece][row] = start_row(a, job.query(a, row), queries[thread] + row * key_pitch);
    }
    // It reads all heads of some positions, then of the next ones.
    const Extent span = plan.part_of(job.extent, task / jobs);
    BlockCells cells[2];
    BlockCells *now = &cells[0], *later = &cells[1];
    now->find(a.pages, job.sequence, span, span.first);
    for (int32_t start = span.first; start < span.end; start += kBlockPositions) {
      later->find(a.pages, job.sequence, span, start + kBlockPositions);
      for (uint32_t i = 0; i < job.heads; ++i) {
        const uint32_t first = i * job.height, head = job.first_head + i;
        kernels.attend({a, decode_keys, decode_values, static_cast<int32_t>(job.height), key_pitch,
                        value_pitch, rows[piece] + first, queries[thread] + first * key_pitch,
                        weighed[piece] + first * value_pitch, decoded[thread], transposed[thread],
                        logits[thread], kept[thread]},
                       now->of_head(head),
                       i + 1 < job.heads ? now->of_head(head + 1) : later->of_head(job.first_head));
      }
      std::swap(now, later);
    }
    for (uint32_t row = 0; !split && row < job.rows(); ++row) finish(job, row, piece);
  });
  if (!split) return;
  workers.for_each(jobs * most_rows, plan.parts * value_pitch, [&](int64_t item, int) {
    const Job& job = plan.jobs[item / most_rows];
    if (item % most_rows < job.rows()) finish(job, item % most_rows, item / most_rows);
  });
}

}  // namespace jaxggml::cpu
