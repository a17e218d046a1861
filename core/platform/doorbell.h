#ifndef KILN_CORE_PLATFORM_DOORBELL_H_
#define KILN_CORE_PLATFORM_DOORBELL_H_

#include <atomic>
#include <cstdint>

#include "absl/functional/function_ref.h"

namespace kiln {

// Where the calling thread was running a moment ago.
int CurrentCpu();

// Lets one thread wait for a condition that others make true. Nothing writes to it unless the
// waiter goes to sleep, so ringing it usually costs neither a system call nor a cache miss.
class Doorbell {
 public:
  // Spins for about 100 microseconds, and then sleeps. It yields the CPU now and then, unless
  // `their_cpu` says that the awaited thread is on another: a yield would then only hand a whole
  // time slice to some other program. `ready` must make sequentially consistent loads.
  void AwaitUntil(absl::FunctionRef<bool()> ready, const std::atomic<int>* their_cpu = nullptr);

  // To follow the sequentially consistent store that makes the condition true.
  void Ring() {
    if (asleep_.load() != 0 && asleep_.exchange(0) != 0) Wake();
  }

 private:
  void Wake();

  std::atomic<uint32_t> asleep_ = 0;
};

}  // namespace kiln

#endif  // KILN_CORE_PLATFORM_DOORBELL_H_
