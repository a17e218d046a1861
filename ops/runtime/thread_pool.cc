#include "kiln/ops/runtime/thread_pool.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <new>

#include "kiln/core/base/made_once.h"
#include "kiln/core/platform/cpu_quota.h"
#include "kiln/core/platform/futex_word.h"

namespace kiln {
namespace {

// Greater in a forked child than in its parent, and never zero.
std::atomic<uint32_t> fork_generation = 1;

int CountForks() {
  return pthread_atfork(nullptr, nullptr, [] { ++fork_generation; });
}

// The thread takes no signal but its own faults: the host's handlers expect the host's threads.
bool StartThread(pthread_t& thread, void* (*body)(void*), void* argument) {
  sigset_t blocked;
  sigset_t saved;
  sigfillset(&blocked);
  for (const int kept : {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGTRAP, SIGSYS, SIGPROF})
    sigdelset(&blocked, kept);
  pthread_sigmask(SIG_SETMASK, &blocked, &saved);
  const bool started = pthread_create(&thread, nullptr, body, argument) == 0;
  pthread_sigmask(SIG_SETMASK, &saved, nullptr);
  return started;
}

}  // namespace

int AllowedCpus() {
  cpu_set_t cpus[8];  // Linux allows up to 8192 CPUs, and refuses a mask shorter than its own.
  if (sched_getaffinity(0, sizeof(cpus), cpus) == 0) return CPU_COUNT_S(sizeof(cpus), cpus);
  return std::max(1, static_cast<int>(sysconf(_SC_NPROCESSORS_ONLN)));
}

int AvailableThreads() { return std::min(AllowedCpus(), CgroupCpuQuota().value_or(INT_MAX)); }

// The workers of one process. One thread at a time may call Run.
class ThreadPool::Team {
 public:
  explicit Team(int threads) : lanes_(new(std::nothrow) Lane[threads]), max_threads_(threads) {}
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  ~Team() {
    if (!usable()) return;
    for (int i = 1; i < threads_; ++i) lanes_[i].offer.Put(kStop);
    for (int i = 1; i < threads_; ++i) pthread_join(lanes_[i].thread, nullptr);
  }

  // False if memory ran out, or if the workers were left behind by a fork.
  bool usable() const { return lanes_ != nullptr && generation_ == fork_generation; }

  void Run(int count, absl::FunctionRef<void(int)> task) {
    Grow(count);
    const Job job{.task = task, .count = count, .lanes = std::min(count, threads_)};
    ticket_ = ticket_ % (kStop - 1) + 1;
    for (int i = 1; i < job.lanes; ++i) {
      lanes_[i].job = &job;
      lanes_[i].offer.Put(ticket_);
    }
    job.RunLane(0);
    for (int i = 1; i < job.lanes; ++i) TryRunLane(i, ticket_);
    for (int i = 1; i < job.lanes; ++i) lanes_[i].done.Take(lanes_[i].done.Await());
  }

 private:
  static constexpr uint32_t kStop =
      FutexWord::kMaxValue;  // Every other offer is the ticket of a call.

  static constexpr int kMostCallsBeforeRetry = 16;

  struct Job {
    absl::FunctionRef<void(int)> task;
    int count;
    int lanes;

    void RunLane(int lane) const {
      for (int64_t i = lane; i < count; i += lanes) task(static_cast<int>(i));
    }
  };

  // A thread's share of a call. Lane 0 is the caller's. CPUs fetch cache lines in pairs.
  struct alignas(128) Lane {
    FutexWord offer;
    FutexWord done;
    const Job* job = nullptr;  // Valid from taking `offer` until filling `done`.
    Team* team = nullptr;
    pthread_t thread{};
  };

  void Grow(int wanted_threads) {
    while (threads_ < std::min(wanted_threads, max_threads_)) {
      if (calls_before_retry_ > 0) {
        --calls_before_retry_;
        return;
      }
      Lane& lane = lanes_[threads_];
      lane.team = this;
      if (!StartThread(lane.thread, &Work, &lane)) {
        // The shortage may pass, but trying in every call would slow a host where it does not.
        calls_before_retry_ = refusals_;
        refusals_ = std::min(refusals_ + 1, kMostCallsBeforeRetry);
        return;
      }
      ++threads_;
      refusals_ = 0;
    }
  }

  // Returns how many lanes the call has, or 0 if another thread took this one first.
  int TryRunLane(int index, uint32_t ticket) {
    Lane& lane = lanes_[index];
    if (!lane.offer.Take(ticket)) return 0;
    const int lanes = lane.job->lanes;
    lane.job->RunLane(index);
    lane.done.Put(ticket);
    return lanes;
  }

  static void* Work(void* own_lane) {
    Lane& lane = *static_cast<Lane*>(own_lane);
    Team& team = *lane.team;
    const int index = static_cast<int>(&lane - team.lanes_.get());
    pthread_setname_np(pthread_self(), "kiln-worker");
    for (uint32_t ticket = lane.offer.Await(); ticket != kStop; ticket = lane.offer.Await()) {
      const int lanes = team.TryRunLane(index, ticket);
      // The ticket keeps a slow helper from taking the next call's lanes from their workers.
      for (int i = 1; i < lanes; ++i) team.TryRunLane((index + i) % lanes, ticket);
    }
    return nullptr;
  }

  const std::unique_ptr<Lane[]> lanes_;
  const uint32_t generation_ = fork_generation;
  // The caller's own state, kept off the cache line that workers read.
  alignas(128) int max_threads_;
  int threads_ = 1;
  int refusals_ = 0;  // Attempts in a row to start a thread that have failed.
  int calls_before_retry_ = 0;
  uint32_t ticket_ = 0;
};

ThreadPool::ThreadPool(int threads) : threads_(std::max(threads, 1)) { MadeOnce<CountForks>(); }

ThreadPool::~ThreadPool() = default;

void ThreadPool::ParallelFor(int count, absl::FunctionRef<void(int)> task) {
  if (count > 1 && threads_ > 1 && TryRunOnTeam(count, task)) return;
  for (int i = 0; i < count; ++i) task(i);
}

bool ThreadPool::TryRunOnTeam(int count, absl::FunctionRef<void(int)> task) {
  const uint32_t generation = fork_generation.load(std::memory_order_relaxed);
  if (claim_.exchange(generation, std::memory_order_acq_rel) == generation) return false;
  if (team_ == nullptr || !team_->usable()) team_.reset(new (std::nothrow) Team(threads_));
  const bool usable = team_ != nullptr && team_->usable();
  if (usable) team_->Run(count, task);
  claim_.store(0, std::memory_order_release);
  return usable;
}

}  // namespace kiln
