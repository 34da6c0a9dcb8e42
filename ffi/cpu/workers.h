// Parallel loops, which spread tasks over the thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "core/numeric.h"
#include "cpu/thread_pool.h"

namespace jaxggml::cpu {

class Workers {
 public:
  Workers(int64_t threads, Schedule schedule)
      : threads_(std::max<int64_t>(threads, 1)), schedule_(std::move(schedule)) {}

  // How many threads to use for work on `values` values. Each gets a microsecond or more of it.
  int threads_for(int64_t values) const {
    return std::clamp<int64_t>(values / kValuesPerTask, 1, threads_);
  }

  // Calls `body(task, thread)` for each task, with `thread` below `threads`. `body` must not throw.
  //
  // A thread starts on a stretch of consecutive tasks, so that what it prefetches is what it reads
  // next. Then it helps with the other stretches, unless those are single tasks: the caller takes
  // any of them that no thread came for.
  template <class Body>
  void run(int64_t tasks, int threads, const Body& body) const {
    const int count = std::min<int64_t>(threads, tasks);
    if (count <= 1) {
      for (int64_t task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    std::vector<Stretch> stretches(count);
    for (int i = 0; i < count; ++i) {
      stretches[i].next.store(tasks * i / count, std::memory_order_relaxed);
      stretches[i].end = tasks * (i + 1) / count;
    }
    const auto work = [&](int thread) {
      for (int i = 0; i < (thread == 0 || tasks > count ? count : 1); ++i) {
        auto& [next, end] = stretches[(thread + i) % count];
        for (int64_t task; next < end && (task = next++) < end;) body(task, thread);
      }
    };
    run_on_thread_pool(std::cref(work), count - 1, schedule_);
  }

  // Calls `body(item, thread)` for each item, which is about `values_each` values of work.
  template <class Body>
  void for_each(int64_t items, int64_t values_each, const Body& body) const {
    const int64_t per_task = std::max<int64_t>(1, kValuesPerTask / values_each);
    run(ceil_div(items, per_task), threads_for(items * values_each), [&](int64_t task, int thread) {
      const int64_t end = std::min(items, (task + 1) * per_task);
      for (int64_t item = task * per_task; item < end; ++item) body(item, thread);
    });
  }

  static constexpr int64_t kValuesPerTask = 1 << 14;
  // The cost of one pass over a float. The unit is one value of a quantized product.
  static constexpr int64_t kFloatCost = 8;

 private:
  struct alignas(64) Stretch {
    std::atomic<int64_t> next;
    int64_t end;
  };

  int64_t threads_;
  Schedule schedule_;
};

}  // namespace jaxggml::cpu
