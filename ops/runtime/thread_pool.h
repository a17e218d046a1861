#ifndef KILN_OPS_RUNTIME_THREAD_POOL_H_
#define KILN_OPS_RUNTIME_THREAD_POOL_H_

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "kiln/ops/runtime/executor.h"

namespace kiln {

// The executor for hosts that bring none.
//
// The caller runs task 0 and offers task i to worker i, so that repeated calls find their data in
// the same caches. Whoever finishes takes the tasks still on offer: a worker that is asleep, is
// descheduled or could not be created delays nothing. Workers start when first needed, or in a
// later call if the system refuses them; after that a call takes no lock and allocates nothing.
//
// A call that finds the pool in use, by another thread or by an enclosing call, runs its tasks
// itself. A forked child starts workers of its own, provided that it was not a task that forked.
class ThreadPool final : public Executor {
 public:
  // `threads` counts the caller.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool() override;

  int concurrency() const override { return threads_; }
  void ParallelFor(int count, absl::FunctionRef<void(int)> task) override;

 private:
  class Team;

  // False if the pool is in use or out of memory; then no task has run.
  bool TryRunOnTeam(int count, absl::FunctionRef<void(int)> task);

  const int threads_;
  // Zero, or the fork generation of the thread that is using team_. A child thereby ignores a claim
  // by a thread that it did not inherit.
  std::atomic<uint32_t> claim_ = 0;
  std::unique_ptr<Team> team_;
};

}  // namespace kiln

#endif  // KILN_OPS_RUNTIME_THREAD_POOL_H_
