#include "kiln/core/platform/doorbell.h"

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

bool Poll(absl::FunctionRef<bool()> ready) {
  for (int i = 0; i < kPollsPerYield; ++i) {
    if (ready()) return true;
    Pause();
  }
  return false;
}

}  // namespace

int CurrentCpu() { return sched_getcpu(); }

void Doorbell::AwaitUntil(absl::FunctionRef<bool()> ready, const std::atomic<int>* their_cpu) {
  if (Poll(ready)) return;  // A short wait never reads the clock.
  // A waiter that wakes too late for its turn spins again, since another is likely to follow.
  while (true) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      if (their_cpu == nullptr || their_cpu->load(std::memory_order_relaxed) == CurrentCpu())
        sched_yield();
      if (Poll(ready)) return;
    } while (std::chrono::steady_clock::now() < deadline);
    asleep_ = 1;
    if (ready()) asleep_ = 0;
    while (asleep_.load() == 1) syscall(SYS_futex, &asleep_, FUTEX_WAIT_PRIVATE, 1, nullptr);
    if (ready()) return;
  }
}

void Doorbell::Wake() { syscall(SYS_futex, &asleep_, FUTEX_WAKE_PRIVATE, 1); }

}  // namespace kiln
