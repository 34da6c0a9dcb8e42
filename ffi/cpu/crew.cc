#include "cpu/crew.h"

#include <atomic>
#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

namespace jaxggml::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// Waking a thread takes as long as a small product does, and a model's products follow each other
// within microseconds. Any longer would keep the pool from XLA's own work.
constexpr std::chrono::microseconds kPatience{50};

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

// Where the leader meets one helper. With a cache line for each, helpers never wait for each other.
class Seat {
 public:
  void offer(const std::function<void(int)>& work) {
    work_ = &work;
    state_.store(kOffered, std::memory_order_release);
  }

  bool has_offer() const { return state_ == kOffered; }

  void accept(int index) {
    if (!answer(kTaken)) return;
    (*work_)(index);
    state_.store(kIdle, std::memory_order_release);
  }

  void withdraw_or_wait() {
    if (has_offer() && answer(kIdle)) return;
    while (!poll([&] { return state_ == kIdle; })) continue;
  }

  // Whether it was vacant, and so now falls to the caller to fill.
  bool reserve() { return !reserved_ && !reserved_.exchange(true); }
  void vacate() { reserved_ = false; }

 private:
  enum State { kIdle, kOffered, kTaken };

  bool answer(State next) {
    State offered = kOffered;
    return state_.compare_exchange_strong(offered, next);
  }

  alignas(64) std::atomic<State> state_{kIdle};
  const std::function<void(int)>* work_ = nullptr;  // Valid while the offer is taken.
  alignas(64) std::atomic<bool> reserved_{false};   // A thread serves here, or is scheduled to.
};

// It has one leader at a time.
class Crew : public std::enable_shared_from_this<Crew> {
 public:
  explicit Crew(Clock::duration patience) : patience_(patience) {}

  void lead(const std::function<void(int)>& work, int helpers, const Schedule& schedule) {
    while (std::ssize(seats_) < helpers) seats_.emplace_back();
    for (int i = 0; i < helpers; ++i) seats_[i].offer(work);
    // Either a helper that is leaving sees its offer, or the leader sees the vacancy.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (int i = 0; i < helpers; ++i) {
      if (seats_[i].reserve()) recruit(seats_[i], i + 1, schedule);
    }
    ++rounds_;
    work(0);
    for (int i = 0; i < helpers; ++i) seats_[i].withdraw_or_wait();
  }

 private:
  void recruit(Seat& seat, int index, const Schedule& schedule) {
    try {
      schedule([crew = shared_from_this(), &seat, index] { crew->serve(seat, index); });
    } catch (const std::bad_alloc&) {
      seat.vacate();  // Others may be at work already, so finish with those.
    }
  }

  // Stays while the crew has work, even work too small to need this seat.
  void serve(Seat& seat, int index) {
    for (uint64_t seen = rounds_;;) {
      if (wait_for_offer(seat)) {
        seat.accept(index);
      } else if (const uint64_t rounds = rounds_; rounds != seen) {
        seen = rounds;
      } else {
        seat.vacate();
        if (!seat.has_offer() || !seat.reserve()) return;
      }
    }
  }

  bool wait_for_offer(const Seat& seat) const {
    for (const auto deadline = Clock::now() + patience_; Clock::now() < deadline;) {
      if (poll([&] { return seat.has_offer(); })) return true;
    }
    return seat.has_offer();
  }

  const Clock::duration patience_;
  alignas(64) std::atomic<uint64_t> rounds_{0};
  std::deque<Seat> seats_;  // Growing moves none of them.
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
