// A thread pool on top of XLA's. The threads that it borrows spin briefly after each piece of work,
// so that the next piece need not wake them.
#pragma once

#include <functional>

namespace jaxggml::cpu {

using Schedule = std::function<void(std::function<void()>)>;

// Calls `work(0)` on this thread, and meanwhile offers `work(1)` to `work(helpers)` to other
// threads. It waits only for the calls that have begun, so the others may never run, and a busy
// pool costs time but never deadlocks.
void run_on_thread_pool(const std::function<void(int)>& work, int helpers,
                        const Schedule& schedule);

}  // namespace jaxggml::cpu
