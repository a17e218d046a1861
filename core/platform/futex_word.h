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

  // Says that the calling thread is the one that will fill it.
  void ExpectFromThisThread();

  // Returns the value without taking it. Spins for about 100 microseconds before it sleeps. It
  // yields the CPU now and then, unless the expected thread was last on another: a yield would then
  // only hand a whole time slice to some other program.
  uint32_t Await();

 private:
  static constexpr uint32_t kAsleep = kMaxValue + 1;  // Empty, and the waiter needs waking.

  void Wake();

  std::atomic<uint32_t> value_ = 0;
  std::atomic<int> filler_cpu_ = -1;
};

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_FUTEX_WORD_H_
