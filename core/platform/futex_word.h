#ifndef KILN_CORE_PLATFORM_FUTEX_WORD_H_
#define KILN_CORE_PLATFORM_FUTEX_WORD_H_

#include <atomic>
#include <cstdint>

namespace kiln {

// A word that any thread may fill and one thread waits on. It holds 1 to kMaxValue, or nothing.
// Filling it makes a system call only if the waiter has gone to sleep.
class FutexWord {
 public:
  static constexpr uint32_t kMaxValue = UINT32_MAX - 1;

  // What the thread wrote before this is visible to whoever sees `value`.
  void Put(uint32_t value) {
    if (value_.exchange(value) == kAsleep) Wake();
  }

  // Empties the word if it holds `value`. Of several threads that try, one succeeds.
  bool Take(uint32_t value) {
    return value_.load(std::memory_order_relaxed) == value &&
           value_.compare_exchange_strong(value, 0);
  }

  // Returns the value without taking it. Spins for about 100 microseconds, yielding the CPU now and
  // then, before it sleeps.
  uint32_t Await();

 private:
  static constexpr uint32_t kAsleep = kMaxValue + 1;  // Empty, and the waiter needs waking.

  void Wake();

  std::atomic<uint32_t> value_ = 0;
};

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_FUTEX_WORD_H_
