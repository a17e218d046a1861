#ifndef KILN_TESTS_SUPPORT_SERIAL_EXECUTOR_H_
#define KILN_TESTS_SUPPORT_SERIAL_EXECUTOR_H_

#include <algorithm>

#include "kiln/ops/runtime/executor.h"

namespace kiln {

// Claims five threads, but runs the tasks one after another, the last first.
class SerialExecutor final : public Executor {
 public:
  int concurrency() const override { return 5; }
  void ParallelFor(int count, absl::FunctionRef<void(int)> task) override {
    ++dispatches;
    most_tasks = std::max(most_tasks, count);
    while (count > 0) task(--count);
  }

  int dispatches = 0;
  int most_tasks = 0;
};

}  // namespace kiln

#endif  // KILN_TESTS_SUPPORT_SERIAL_EXECUTOR_H_
