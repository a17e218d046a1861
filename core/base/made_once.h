#ifndef KILN_CORE_BASE_MADE_ONCE_H_
#define KILN_CORE_BASE_MADE_ONCE_H_

#include <atomic>
#include <cstddef>
#include <mutex>
#include <new>

#include "kiln/core/platform/fork_safe_lock.h"

namespace kiln {

// What kMake() gave at the first call. It is never destroyed. If kMake() throws, the next call
// tries again.
//
// Use this in place of a function's static. A child that is forked while another thread initialises
// one of those waits for ever, and an exception that passes through pthread_once aborts the process
// if memory is too short to load the unwinder.
template <auto kMake>
const auto& MadeOnce() {
  using Value = decltype(kMake());
  alignas(Value) static std::byte memory[sizeof(Value)];
  static std::atomic<const Value*> value = nullptr;
  static constinit ForkSafeLock making;
  if (value.load(std::memory_order_acquire) == nullptr) [[unlikely]] {
    const std::lock_guard lock(making);
    if (value == nullptr) value = new (memory) Value(kMake());
  }
  return *value.load(std::memory_order_relaxed);
}

}  // namespace kiln

#endif  // KILN_CORE_BASE_MADE_ONCE_H_
