#include "kiln/ops/frontends/onnxruntime/thread_count.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "onnxruntime_cxx_api.h"

namespace kiln::ort {
namespace {

// The first roll call waits out another program's time slice. The others need only allow a sleeping
// thread to wake.
constexpr std::chrono::milliseconds kFirstPatience(8);
constexpr std::chrono::milliseconds kPatience(1);

// Each task holds its thread until `most` have arrived, or none has for a while.
int CallRoll(OrtKernelContext* kernel, int most, std::chrono::milliseconds patience) {
  std::mutex mutex;
  std::condition_variable closing;
  int arrived = 0;
  bool is_closed = false;
  const auto closed = [&] { return is_closed; };
  ParallelFor(kernel, most, [&](int) {
    std::unique_lock lock(mutex);
    if (is_closed) return;
    const int place = ++arrived;
    if (place < most) closing.wait_for(lock, patience, closed);
    if (place < arrived) return closing.wait(lock, closed);
    is_closed = true;
    closing.notify_all();
  });
  return arrived;
}

}  // namespace

void ParallelFor(OrtKernelContext* kernel, int count, absl::FunctionRef<void(int)> task) {
  const auto call = [](void* function, size_t index) {
    (*static_cast<decltype(task)*>(function))(static_cast<int>(index));
  };
  Ort::KernelContext(kernel).ParallelFor(call, count, /*num_batch=*/0, &task);
}

int ThreadCount::Get(OrtKernelContext* kernel) {
  const uint64_t query = ++queries_;
  const bool is_power_of_4 = std::has_single_bit(query) && std::countr_zero(query) % 2 == 0;
  if (is_power_of_4) {
    const auto cpus = static_cast<int>(std::thread::hardware_concurrency());
    const auto patience = query == 1 ? kFirstPatience : kPatience;
    if (most_seen_ < cpus)
      most_seen_ = std::max(CallRoll(kernel, cpus, patience), most_seen_.load());
  }
  return most_seen_;
}

}  // namespace kiln::ort
