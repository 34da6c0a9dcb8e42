#include "cpu/crew.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <thread>

namespace jaxggml::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Waking a thread takes as long as a small product does, and a model's products follow each other
// within microseconds. Any longer would keep the pool from XLA's own work.
constexpr std::chrono::microseconds kPatience{100};

// Spins for about a microsecond at most, then lets any thread that needs this core have it.
bool poll(auto is_ready) {
  for (int i = 0; i < 32; ++i) {
    if (is_ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

// It has one leader at a time.
class Crew : public std::enable_shared_from_this<Crew> {
 public:
  explicit Crew(Clock::duration patience) : patience_(patience) {}

  void lead(const std::function<void(int)>& work, int helpers, const Schedule& schedule) {
    work_ = &work;
    finished_ = 0;
    seats_ = helpers;
    for (int missing = helpers - members_; missing > 0; --missing) recruit(schedule);
    work(0);
    const int seated = helpers - std::max(seats_.exchange(0), 0);
    while (!poll([&] { return finished_ == seated; })) continue;
  }

 private:
  void recruit(const Schedule& schedule) {
    ++members_;
    try {
      schedule([crew = shared_from_this()] { crew->serve(); });
    } catch (const std::bad_alloc&) {
      --members_;  // Others may be at work already, so finish with those.
    }
  }

  void serve() {
    while (true) {
      for (auto deadline = Clock::now() + patience_; Clock::now() < deadline || seats_ > 0;) {
        if (poll([&] { return seats_ > 0; }) && take_seat()) deadline = Clock::now() + patience_;
      }
      --members_;
      // A leader may just have counted on this thread.
      if (seats_ <= 0) return;
      ++members_;
    }
  }

  bool take_seat() {
    const int seat = seats_--;
    if (seat <= 0) return false;
    (*work_)(seat);
    ++finished_;
    return true;
  }

  const Clock::duration patience_;
  std::atomic<int> members_{0};  // Threads that serve, or are scheduled to.
  alignas(64) std::atomic<int> seats_{0};
  const std::function<void(int)>* work_ = nullptr;  // Valid for whoever holds a seat.
  alignas(64) std::atomic<int> finished_{0};
};

}  // namespace

void share_with_crew(const std::function<void(int)>& work, int helpers, const Schedule& schedule) {
  static const auto standing = std::make_shared<Crew>(kPatience);
  static std::mutex leadership;
  if (const std::unique_lock lock(leadership, std::try_to_lock); lock) {
    standing->lead(work, helpers, schedule);
  } else {
    std::make_shared<Crew>(Clock::duration::zero())->lead(work, helpers, schedule);
  }
}

}  // namespace jaxggml::cpu
