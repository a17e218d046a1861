#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_THREAD_COUNT_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_THREAD_COUNT_H_

#include <atomic>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "onnxruntime_c_api.h"

namespace kiln::ort {

// Calls task(0) ... task(count - 1) on the session's threads. No task may throw.
void ParallelFor(OrtKernelContext* kernel, int count, absl::FunctionRef<void(int)> task);

// The size of a session's pool. ONNX Runtime lends its threads but does not say how many there
// are, so this counts those that turn up for a roll call. A busy thread may miss one, which costs
// speed but changes no result, so the roll is called again at ever longer intervals.
class ThreadCount {
 public:
  int Get(OrtKernelContext* kernel);

 private:
  std::atomic<int> most_seen_ = 1;
  std::atomic<uint64_t> queries_ = 0;
};

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_THREAD_COUNT_H_
