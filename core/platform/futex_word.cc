#include "kiln/core/platform/futex_word.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>

namespace kiln {
namespace {

// Long enough to bridge the gap between the layers of a model, short enough to go unnoticed when
// idle.
constexpr std::chrono::microseconds kSpinTime{100};
constexpr int kPollsPerYield = 128;

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // Most cores treat `yield` as a no-op.
#endif
}

uint32_t Poll(const std::atomic<uint32_t>& word) {
  for (int i = 0; i < kPollsPerYield; ++i) {
    if (const uint32_t value = word.load(std::memory_order_acquire)) return value;
    Pause();
  }
  return 0;
}

}  // namespace

void FutexWord::ExpectFromThisThread() {
  filler_cpu_.store(sched_getcpu(), std::memory_order_relaxed);
}

uint32_t FutexWord::Await() {
  if (const uint32_t value = Poll(value_)) return value;  // A short wait never reads the clock.
  // A waiter that wakes and finds the value taken spins again, since another is likely to follow.
  while (true) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      const int filler_cpu = filler_cpu_.load(std::memory_order_relaxed);
      if (filler_cpu < 0 || filler_cpu == sched_getcpu()) sched_yield();
      if (const uint32_t value = Poll(value_)) return value;
    } while (std::chrono::steady_clock::now() < deadline);
    if (uint32_t empty = 0; value_.compare_exchange_strong(empty, kAsleep)) {
      while (value_.load() == kAsleep)
        syscall(SYS_futex, &value_, FUTEX_WAIT_PRIVATE, kAsleep, nullptr);
    }
  }
}

void FutexWord::Wake() { syscall(SYS_futex, &value_, FUTEX_WAKE_PRIVATE, 1); }

}  // namespace kiln
