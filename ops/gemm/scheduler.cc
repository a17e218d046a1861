// Shares a prepared product's blocks among tasks. Each task starts with an even stretch of them,
// and takes from the others' when its own runs out. None ever waits for another, and the depth is
// never split between two. A host's shares cannot see each other, so each keeps to its own stretch.

#include "kiln/ops/gemm/scheduler.h"

#include <atomic>
#include <new>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/thread_state.h"
#include "kiln/jit/runtime/kernel_lister.h"
#include "kiln/ops/gemm/gemm_loop.h"
#include "kiln/ops/gemm/plan_cache.h"
#include "kiln/ops/runtime/resource_checks.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {
namespace {

// The blocks of one task's stretch that nobody has taken yet.
struct alignas(kCacheLineBytes) Backlog {
  std::atomic<int64_t> next;
  int64_t end;
};

// A share is one task. A whole call has the scratch of all its tasks, and then their backlogs.
// There is room to align either.
int64_t ScratchBytes(const PreparedGemm& gemm, int shares) {
  const int64_t task_bytes = gemm.scratch().bytes;
  return Blob::kDefaultAlignment +
         (shares > 0 ? task_bytes
                     : gemm.schedule().tasks * (task_bytes + int64_t{sizeof(Backlog)}));
}

Range StretchOf(const PreparedGemm& gemm, int task) {
  const int tasks = gemm.schedule().tasks;
  if (tasks == 1) return {0, gemm.blocks()};  // Spares a small call the divisions.
  return {gemm.blocks() * task / tasks, gemm.blocks() * (task + 1) / tasks};
}

absl::Status RunOnThreads(Engine& engine, const GemmCall& call, const PreparedGemm& gemm,
                          std::byte* scratch) {
  const int tasks = gemm.schedule().tasks;
  const int64_t task_bytes = gemm.scratch().bytes;
  auto* const backlogs = reinterpret_cast<Backlog*>(scratch + tasks * task_bytes);
  for (int i = 0; i < tasks; ++i)
    new (&backlogs[i]) Backlog{StretchOf(gemm, i).begin, StretchOf(gemm, i).end};
  return engine.RunTasks(tasks, [&](int task) {
    GemmLoop loop(call, gemm, engine.cache(), scratch + task * task_bytes);
    for (int i = 0; i < tasks; ++i) {
      Backlog& backlog = backlogs[(task + i) % tasks];
      while (backlog.next.load(std::memory_order_relaxed) < backlog.end) {
        const int64_t block = backlog.next++;
        if (block < backlog.end) KILN_RETURN_IF_ERROR(loop.RunBlock(block));
      }
    }
    return absl::OkStatus();
  });
}

absl::Status RunAndRecord(Engine& engine, const GemmCall& call, PlanCache::Entry& entry,
                          std::byte* scratch) {
  GemmLoop loop(call, entry.gemm, engine.cache(), scratch);
  loop.RecordIn(entry.recording);
  KILN_RETURN_IF_ERROR(loop.RunBlock(0));
  entry.recording.End();
  return absl::OkStatus();
}

}  // namespace

absl::Status RunGemm(Engine& engine, GemmCall& call, const Resources& resources,
                     const SmallCall* small) {
  KILN_RETURN_IF_ERROR(CheckShare(call.name(), resources.share, resources.shares));
  if (call.empty()) return absl::OkStatus();
  if (call.kind != ProductKind::kF32) small = nullptr;
  const Borrowed<PlanCache> cache;
  PlanCache::Entry& entry =
      cache->Find(engine, call.problem(), Threading::Of(engine, resources), small);
  const PreparedGemm& gemm = entry.gemm;
  gemm.Orient(call);

  const int64_t bytes = ScratchBytes(gemm, resources.shares);
  std::byte* scratch = resources.scratch.data();
  if (scratch == nullptr) {
    KILN_RETURN_IF_ERROR(cache->scratch().Ensure(bytes));
    scratch = cache->scratch().data();
  } else {
    KILN_RETURN_IF_ERROR(CheckScratch(call.name(), resources, bytes));
    scratch += -reinterpret_cast<uintptr_t>(scratch) % Blob::kDefaultAlignment;
  }

  const int tasks = gemm.schedule().tasks;
  if (resources.share >= tasks) return absl::OkStatus();
  if (resources.shares == 0 && tasks > 1) return RunOnThreads(engine, call, gemm, scratch);
  return engine.RunTasks(1, [&](int) {
    if (small != nullptr && entry.recording.Begin(*small, call, gemm, scratch))
      return RunAndRecord(engine, call, entry, scratch);
    return gemm.Run(call, StretchOf(gemm, resources.share), engine.cache(), scratch);
  });
}

absl::StatusOr<int64_t> GemmScratchBytes(Engine& engine, const GemmCall& call, int shares) {
  KILN_RETURN_IF_ERROR(CheckShare(call.name(), 0, shares));
  if (call.empty()) return 0;
  PreparedGemm gemm;
  PrepareOn(engine, call.problem(), {shares > 0 ? shares : engine.threads(), /*caller_owned=*/true},
            gemm);
  return ScratchBytes(gemm, shares);
}

absl::StatusOr<Description> DescribeGemm(Engine& engine, GemmCall& call, bool with_listing) {
  if (call.empty()) return Description{.summary = "The output is empty, so no kernel runs."};
  const Problem problem = call.problem();
  const Threading threading = {engine.threads()};
  PreparedGemm gemm;
  PrepareOn(engine, problem, threading, gemm);
  Description description = {.summary = Summarize(engine, problem, threading, gemm)};
  if (!with_listing) return description;

  gemm.Orient(call);
  KILN_ASSIGN_OR_RETURN(Blob scratch, Blob::Allocate(gemm.scratch().bytes));
  KernelLister lister(engine.isa().isa);
  GemmLoop loop(call, gemm, lister, scratch.data(), /*query_only=*/true);
  // The blocks at the corners have every kind of tile.
  for (const int64_t row : {int64_t{0}, gemm.row_blocks() - 1}) {
    for (const int64_t col : {int64_t{0}, gemm.col_blocks() - 1})
      KILN_RETURN_IF_ERROR(loop.RunBlock(row * gemm.col_blocks() + col));
  }
  description.listing = lister.listing();
  return description;
}

}  // namespace kiln
