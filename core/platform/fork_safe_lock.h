#ifndef KILN_CORE_PLATFORM_FORK_SAFE_LOCK_H_
#define KILN_CORE_PLATFORM_FORK_SAFE_LOCK_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>

#include "kiln/core/platform/process.h"

namespace kiln {

// A lock for rare work, which a forked child finds free even if a thread of its parent held it. So
// each step under it must leave a state that the child can go on from.
class ForkSafeLock {
 public:
  // NOLINTBEGIN(readability-identifier-naming): the names that std::lock_guard calls.
  void lock() {
    for (const int32_t self = ProcessId(); holder_.exchange(self) == self;)
      std::this_thread::sleep_for(std::chrono::microseconds(10));
  }
  void unlock() { holder_ = 0; }
  // NOLINTEND(readability-identifier-naming)

 private:
  std::atomic<int32_t> holder_ = 0;
};

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_FORK_SAFE_LOCK_H_
