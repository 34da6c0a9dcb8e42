// Threads of a borrowed pool, which stay for a moment after one piece of work in case of another.
#pragma once

#include <functional>

namespace jaxggml::cpu {

using Schedule = std::function<void(std::function<void()>)>;

// Calls `work(0)`, and offers `work(1)` to `work(helpers)` to other threads for as long as that
// takes. It waits only for those that have begun, so a busy pool costs time, but never a deadlock.
void run_on_thread_pool(const std::function<void(int)>& work, int helpers,
                        const Schedule& schedule);

}  // namespace jaxggml::cpu
