#ifndef KILN_OPS_RUNTIME_EXECUTOR_H_
#define KILN_OPS_RUNTIME_EXECUTOR_H_

#include "absl/functional/function_ref.h"
#include "kiln/core/base/api.h"

namespace kiln {

// A host's parallel-for. Kiln's tasks never wait for one another and never throw, so they may run
// in any order, on any threads, or one after another.
class KILN_API Executor {
 public:
  virtual ~Executor() = default;

  // How many tasks can run at once. Kiln never asks for more in one call.
  virtual int concurrency() const = 0;
  // Calls task(0) ... task(count - 1), each once, and returns when all have returned. May be called
  // from several threads at once.
  virtual void ParallelFor(int count, absl::FunctionRef<void(int)> task) = 0;
};

}  // namespace kiln

#endif  // KILN_OPS_RUNTIME_EXECUTOR_H_
