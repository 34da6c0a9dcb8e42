// Spreads tasks over a borrowed thread pool.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

#include "core/numeric.h"

namespace jaxggml::cpu {

class Workers {
 public:
  using Schedule = std::function<void(std::function<void()>)>;

  Workers(int64_t threads, Schedule schedule)
      : threads_(std::max<int64_t>(threads, 1)), schedule_(std::move(schedule)) {}

  // How many threads to use for work on `values` values. Waking one costs a few microseconds.
  int threads_for(int64_t values) const {
    return std::clamp<int64_t>(values / kValuesPerThread, 1, threads_);
  }

  // Calls `body(task, thread)` for each task, with `thread` below `threads`. `body` must not throw.
  //
  // The caller claims tasks too, and waits only for those that a running thread has claimed. So a
  // busy pool costs time, but never a deadlock.
  template <class Body>
  void run(int64_t tasks, int threads, const Body& body) const {
    struct Progress {
      std::atomic<int64_t> claimed{0}, done{0};
    };
    // A thread that starts late finds no task left, and touches nothing but `progress`.
    const auto progress = std::make_shared<Progress>();
    const auto work = [progress, tasks, body = &body](int thread) {
      for (int64_t task; (task = progress->claimed++) < tasks; ++progress->done) {
        (*body)(task, thread);
      }
    };
    try {
      for (int thread = 1; thread < std::min<int64_t>(threads, tasks); ++thread) {
        schedule_([work, thread] { work(thread); });
      }
    } catch (const std::bad_alloc&) {
      // Threads may be at work already, so finish with those.
    }
    work(0);
    while (progress->done < tasks) std::this_thread::yield();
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

  static constexpr int64_t kValuesPerTask = 1 << 16;

 private:
  static constexpr int64_t kValuesPerThread = 1 << 17;

  int64_t threads_;
  Schedule schedule_;
};

}  // namespace jaxggml::cpu
