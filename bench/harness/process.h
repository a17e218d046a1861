#ifndef KILN_BENCH_HARNESS_PROCESS_H_
#define KILN_BENCH_HARNESS_PROCESS_H_

// Gives every contender the same conditions: cores and page size.

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"

namespace kiln::bench {

inline constexpr size_t kHugePageBytes = size_t{2} << 20;

std::vector<int> AllowedCpus();
// Confines a thread, by default the calling one.
void RunOn(absl::Span<const int> cpus, int thread_id = 0);
// Gives the first CPU to the calling thread, and the others in turn to the remaining threads. A
// pool starts its workers one after another, so those of one pool get different CPUs.
void PinEachThread(absl::Span<const int> cpus);
absl::Status WaitForOtherThreadsToSleep();
// How long the threads have been ready to run but kept off their CPUs, in all. Zero if unknown.
double SecondsWaitedForCpus();

// Zeroed memory, aligned to a cache line, and on huge pages from 2 MiB up, as Kiln's own is.
std::shared_ptr<void> AllocateBytes(int64_t bytes);

template <typename T>
std::shared_ptr<T> Allocate(int64_t count) {
  return std::static_pointer_cast<T>(AllocateBytes(count * int64_t{sizeof(T)}));
}

}  // namespace kiln::bench

#endif  // KILN_BENCH_HARNESS_PROCESS_H_
