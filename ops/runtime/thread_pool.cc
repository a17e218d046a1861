// A fork-join pool without locks. Each thread has a slot, which holds two futex words. In a call:
//
//  1. The caller gives the call a new ticket, and puts it in each worker's `offer`.
//  2. Whoever takes a slot's offer, by compare-and-swap, runs that slot's tasks and then puts the
//     ticket in its `done`. That is usually the slot's own worker.
//  3. A worker that has finished tries to take a few other slots' offers, and the caller all.
//  4. The caller waits for every `done`.
//
// An idle worker spins briefly, and then sleeps. A fork leaves the workers behind, so a team
// records the fork generation in which it was made, and a child makes a new team.

#include "kiln/ops/runtime/thread_pool.h"

#include <algorithm>
#include <new>

#include "kiln/core/base/made_once.h"
#include "kiln/core/platform/futex_word.h"
#include "kiln/core/platform/process.h"
#include "kiln/core/platform/worker_thread.h"

namespace kiln {
namespace {

// Greater in a forked child than in its parent, and never zero.
std::atomic<uint32_t> fork_generation = 1;

bool CountForks() {
  return CallAroundForks(nullptr, nullptr, [] { ++fork_generation; });
}

}  // namespace

// The workers of one process. One thread at a time may call Run.
class ThreadPool::Team {
 public:
  explicit Team(int threads) : slots_(new(std::nothrow) Slot[threads]), max_threads_(threads) {}
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  ~Team() {
    if (!usable()) return;
    for (int i = 1; i < threads_; ++i) slots_[i].offer.Put(kStop);
    for (int i = 1; i < threads_; ++i) slots_[i].thread.Join();
  }

  // False if memory ran out, or if the workers were left behind by a fork.
  bool usable() const { return slots_ != nullptr && generation_ == fork_generation; }

  void Run(int count, absl::FunctionRef<void(int)> task) {
    Grow(count);
    const Job job{.task = task, .count = count, .slots = std::min(count, threads_)};
    ticket_ = ticket_ % (kStop - 1) + 1;
    for (int i = 1; i < job.slots; ++i) {
      slots_[i].job = &job;
      slots_[i].offer.Put(ticket_);
    }
    job.RunSlot(0);
    for (int i = 1; i < job.slots; ++i) TryRunSlot(i, ticket_);
    for (int i = 1; i < job.slots; ++i) slots_[i].done.Take(slots_[i].done.Await());
  }

 private:
  // Every other offer is the ticket of a call.
  static constexpr uint32_t kStop = FutexWord::kMaxValue;

  static constexpr int kMostCallsBeforeRetry = 16;

  struct Job {
    absl::FunctionRef<void(int)> task;
    int count;
    int slots;

    void RunSlot(int slot) const {
      for (int64_t i = slot; i < count; i += slots) task(static_cast<int>(i));
    }
  };

  // One thread's part of a call. Slot 0 is the caller's. The alignment is two cache lines, since
  // CPUs fetch them in pairs.
  struct alignas(128) Slot {
    FutexWord offer;
    FutexWord done;
    const Job* job = nullptr;  // Valid from taking `offer` until filling `done`.
    Team* team = nullptr;
    WorkerThread thread;
  };

  void Grow(int wanted_threads) {
    while (threads_ < std::min(wanted_threads, max_threads_)) {
      if (calls_before_retry_ > 0) {
        --calls_before_retry_;
        return;
      }
      Slot& slot = slots_[threads_];
      slot.team = this;
      if (!slot.thread.Start(&Work, &slot)) {
        // The shortage may pass, but trying in every call would slow a host where it does not.
        calls_before_retry_ = refusals_;
        refusals_ = std::min(refusals_ + 1, kMostCallsBeforeRetry);
        return;
      }
      ++threads_;
      refusals_ = 0;
    }
  }

  // Returns how many slots the call has, or 0 if another thread took this one first.
  int TryRunSlot(int index, uint32_t ticket) {
    Slot& slot = slots_[index];
    if (!slot.offer.Take(ticket)) return 0;
    slot.done.ExpectFromThisThread();
    const int slots = slot.job->slots;
    slot.job->RunSlot(index);
    slot.done.Put(ticket);
    return slots;
  }

  static void* Work(void* own_slot) {
    Slot& slot = *static_cast<Slot*>(own_slot);
    Team& team = *slot.team;
    const int index = static_cast<int>(&slot - team.slots_.get());
    WorkerThread::NameThisThread("kiln-worker");
    for (uint32_t ticket = slot.offer.Await(); ticket != kStop; ticket = slot.offer.Await()) {
      const int slots = team.TryRunSlot(index, ticket);
      // Steal what is on offer. The ticket keeps a slow thread from stealing the next call's tasks.
      for (int i = 1; i < slots; i *= 2) team.TryRunSlot((index + i) % slots, ticket);
    }
    return nullptr;
  }

  const std::unique_ptr<Slot[]> slots_;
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
