// A fork-join pool without locks. Moving a cache line between a server's cores takes up to 300 ns,
// so a call moves few, and none of them one worker after another:
//
//  1. The caller posts the job, with a new ticket, on one line that every idle worker watches.
//  2. Each thread has a slot. Whoever raises a slot's `claimed` to the ticket runs its tasks, and
//     then counts that in its `finished`. That is usually the slot's own worker.
//  3. A worker that has finished tries to claim a few other slots, and the caller all.
//  4. The caller waits until every slot has finished.
//
// An idle worker spins briefly, and then sleeps. A fork leaves the workers behind, so a team
// records the fork generation in which it was made, and a child makes a new team.

#include "kiln/ops/runtime/thread_pool.h"

#include <algorithm>
#include <new>
#include <optional>

#include "kiln/core/base/made_once.h"
#include "kiln/core/platform/doorbell.h"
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
  static constexpr int kMostThreads = 8190;

  explicit Team(int threads) : slots_(new(std::nothrow) Slot[threads]), max_threads_(threads) {}
  Team(const Team&) = delete;
  Team& operator=(const Team&) = delete;

  ~Team() {
    if (!usable()) return;
    board_.posting = kStop;
    for (int i = 1; i < threads_; ++i) slots_[i].bell.Ring();
    for (int i = 1; i < threads_; ++i) slots_[i].thread.Join();
  }

  // False if memory ran out, or if the workers were left behind by a fork.
  bool usable() const { return slots_ != nullptr && generation_ == fork_generation; }

  void Run(int count, absl::FunctionRef<void(int)> task) {
    Grow(count);
    const int slots = std::min(count, threads_);
    posting_ = (posting_ / kSlotLimit + 1) * kSlotLimit + slots;
    board_.task.emplace(task);
    board_.count = count;
    board_.frame.store(__builtin_frame_address(0), std::memory_order_relaxed);
    board_.posting = posting_;
    for (int i = 1; i < slots; ++i) slots_[i].bell.Ring();
    for (int64_t i = 0; i < count; i += slots) task(static_cast<int>(i));
    for (int i = 1; i < slots; ++i) TryRunSlot(i, posting_);
    for (int i = 1; i < slots; ++i) {
      Slot& slot = slots_[i];
      const uint32_t offers = ++slot.offers;
      callers_bell_.AwaitUntil([&] { return slot.finished == offers; }, &slot.cpu);
    }
  }

 private:
  // A posting is a call's ticket times this, plus its number of slots.
  static constexpr uint64_t kSlotLimit = kMostThreads + 2;
  static constexpr uint64_t kStop = UINT64_MAX;
  static constexpr int kMostCallsBeforeRetry = 16;
  // The closures of a task lie in the frames just above Run's, and point at one another. Fetching
  // this many lines at once spares a worker following them one miss at a time.
  static constexpr int kFrameLines = 16;

  static int SlotsOf(uint64_t posting) { return static_cast<int>(posting % kSlotLimit); }

  // What different threads write is two cache lines apart, since CPUs fetch them in pairs.
  struct alignas(128) Board {
    std::atomic<uint64_t> posting = 0;
    std::atomic<const void*> frame = nullptr;
    // These two are valid from claiming a slot until it has finished.
    std::optional<absl::FunctionRef<void(int)>> task;
    int count = 0;
  };

  // One thread's part of a call. Slot 0 is the caller's, and is not used.
  struct Slot {
    alignas(128) std::atomic<uint64_t> claimed = 0;
    std::atomic<uint32_t> finished = 0;
    std::atomic<int> cpu = 0;  // Of the thread that claimed it.
    alignas(128) Doorbell bell;
    Team* team = nullptr;
    WorkerThread thread;
    alignas(128) uint32_t offers = 0;  // The caller's count of the calls that have had this slot.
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

  void TryRunSlot(int index, uint64_t posting) {
    Slot& slot = slots_[index];
    uint64_t last = slot.claimed.load(std::memory_order_relaxed);
    if (last >= posting || !slot.claimed.compare_exchange_strong(last, posting)) return;
    slot.cpu.store(CurrentCpu(), std::memory_order_relaxed);
    for (int64_t i = index; i < board_.count; i += SlotsOf(posting))
      (*board_.task)(static_cast<int>(i));
    ++slot.finished;
    callers_bell_.Ring();
  }

  static void* Work(void* own_slot) {
    Slot& slot = *static_cast<Slot*>(own_slot);
    Team& team = *slot.team;
    const int index = static_cast<int>(&slot - team.slots_.get());
    WorkerThread::NameThisThread("kiln-worker");
    for (uint64_t posting = 0;;) {
      slot.bell.AwaitUntil([&, last = posting] {
        posting = team.board_.posting;
        return posting != last && index < SlotsOf(posting);
      });
      if (posting == kStop) return nullptr;
      const auto* frame =
          static_cast<const char*>(team.board_.frame.load(std::memory_order_relaxed));
      for (int64_t line = 0; line < kFrameLines; ++line) __builtin_prefetch(frame + 64 * line);
      // A store asks for the line as a whole, where the claim's load would first get a shared copy.
      slot.cpu.store(CurrentCpu(), std::memory_order_relaxed);
      for (int i = 0; i < SlotsOf(posting); i = std::max(1, 2 * i)) {
        if (const int other = (index + i) % SlotsOf(posting)) team.TryRunSlot(other, posting);
      }
    }
  }

  Board board_;
  const std::unique_ptr<Slot[]> slots_;
  const uint32_t generation_ = fork_generation;
  Doorbell callers_bell_;
  // The caller's own state, kept off the cache lines that workers read.
  alignas(128) int max_threads_;
  int threads_ = 1;
  int refusals_ = 0;  // Attempts in a row to start a thread that have failed.
  int calls_before_retry_ = 0;
  uint64_t posting_ = 0;
};

ThreadPool::ThreadPool(int threads) : threads_(std::clamp(threads, 1, Team::kMostThreads)) {
  MadeOnce<CountForks>();
}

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
