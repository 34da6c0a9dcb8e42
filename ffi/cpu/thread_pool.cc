#include "cpu/thread_pool.h"

#include <atomic>
#include <chrono>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

namespace jaxggml::cpu {
namespace {

using Clock = std::chrono::steady_clock;

// How long an idle helper spins. Waking a thread takes as long as a small product, and a model's
// products follow each other within microseconds. Spinning longer would hold up XLA's own work.
constexpr std::chrono::microseconds kSpinTime{50};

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

// Passes work from the leader, which is the calling thread, to one helper thread. Each mailbox has
// its own cache line, so helpers never wait for each other.
class Mailbox {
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

  // Returns true if the mailbox had no helper, in which case the caller must supply one.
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

// Only one thread at a time may call `lead`.
class ThreadPool : public std::enable_shared_from_this<ThreadPool> {
 public:
  explicit ThreadPool(Clock::duration spin_time) : spin_time_(spin_time) {}

  void lead(const std::function<void(int)>& work, int helpers, const Schedule& schedule) {
    while (std::ssize(mailboxes_) < helpers) mailboxes_.emplace_back();
    for (int i = 0; i < helpers; ++i) mailboxes_[i].offer(work);
    // Either a helper that is leaving sees its offer, or the leader sees the vacancy.
    std::atomic_thread_fence(std::memory_order_seq_cst);
    for (int i = 0; i < helpers; ++i) {
      if (mailboxes_[i].reserve()) recruit(mailboxes_[i], i + 1, schedule);
    }
    ++rounds_;
    work(0);
    for (int i = 0; i < helpers; ++i) mailboxes_[i].withdraw_or_wait();
  }

 private:
  void recruit(Mailbox& mailbox, int index, const Schedule& schedule) {
    try {
      schedule([pool = shared_from_this(), &mailbox, index] { pool->serve(mailbox, index); });
    } catch (const std::bad_alloc&) {
      mailbox.vacate();  // Others may be at work already, so finish with those.
    }
  }

  // A helper's loop. It stays while the pool has work, even work too small to need this helper.
  void serve(Mailbox& mailbox, int index) {
    for (uint64_t seen = rounds_;;) {
      if (wait_for_offer(mailbox)) {
        mailbox.accept(index);
      } else if (const uint64_t rounds = rounds_; rounds != seen) {
        seen = rounds;
      } else {
        mailbox.vacate();
        if (!mailbox.has_offer() || !mailbox.reserve()) return;
      }
    }
  }

  bool wait_for_offer(const Mailbox& mailbox) const {
    for (const auto deadline = Clock::now() + spin_time_; Clock::now() < deadline;) {
      if (poll([&] { return mailbox.has_offer(); })) return true;
    }
    return mailbox.has_offer();
  }

  const Clock::duration spin_time_;
  alignas(64) std::atomic<uint64_t> rounds_{0};
  std::deque<Mailbox> mailboxes_;  // Growing moves none of them.
};

}  // namespace

void run_on_thread_pool(const std::function<void(int)>& work, int helpers,
                        const Schedule& schedule) {
  static const auto standing = std::make_shared<ThreadPool>(kSpinTime);
  static std::mutex leadership;
  if (const std::unique_lock lock(leadership, std::try_to_lock); lock) {
    standing->lead(work, helpers, schedule);
  } else {
    std::make_shared<ThreadPool>(Clock::duration::zero())->lead(work, helpers, schedule);
  }
}

}  // namespace jaxggml::cpu
