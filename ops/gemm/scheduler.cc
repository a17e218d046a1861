// Runs a prepared product's tasks. Each has the blocks of a region, and then steals from the
// others. The depth is never split between two. A host's shares cannot see each other, so each
// keeps to its own region.
//
// An LHS that several tasks would each convert is converted once, in a dispatch of its own.

#include "kiln/ops/gemm/scheduler.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <optional>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/thread_state.h"
#include "kiln/jit/runtime/kernel_lister.h"
#include "kiln/ops/gemm/gemm_loop.h"
#include "kiln/ops/gemm/plan_cache.h"
#include "kiln/ops/runtime/resource_checks.h"
#include "kiln/ops/runtime/scratch.h"
#include "kiln/ops/runtime/work_stealing.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {
namespace {

// A share is one task. A whole call has the scratch of all its tasks, their backlogs, and then any
// shared LHS. There is room to align either.
int64_t ScratchBytes(const PreparedGemm& gemm, int shares) {
  const ScratchLayout& layout = gemm.scratch();
  if (shares > 0) return kScratchAlignment + layout.bytes;
  return kScratchAlignment +
         gemm.schedule().division.tasks * (layout.bytes + int64_t{sizeof(Backlog)}) +
         layout.shared.bytes;
}

// Converts pieces of the LHS until there are none left. `next` counts those of all the tasks.
absl::Status ConvertPieces(GemmLoop& loop, const Schedule& schedule, int64_t m,
                           std::atomic<int64_t>& next) {
  constexpr int64_t kPiecesPerTask = 4;
  const TaskDivision& division = schedule.division;
  const int64_t batch = division.row_units / CeilDiv(m, division.unit_rows);
  const int64_t rows = RoundUp(CeilDiv(m, CeilDiv(kPiecesPerTask * division.tasks, batch)),
                               schedule.lhs_format.width);
  const int64_t pieces = CeilDiv(m, rows);
  for (int64_t piece = next++; piece < batch * pieces; piece = next++) {
    const int64_t first = piece % pieces * rows;
    KILN_RETURN_IF_ERROR(loop.ConvertSharedLhs(piece / pieces, {first, std::min(m, first + rows)}));
  }
  return absl::OkStatus();
}

absl::Status RunOnThreads(Engine& engine, const GemmCall& call, const PreparedGemm& gemm,
                          std::byte* scratch) {
  const Schedule& schedule = gemm.schedule();
  const int tasks = schedule.division.tasks;
  const int64_t task_bytes = gemm.scratch().bytes;
  auto* const backlogs = reinterpret_cast<Backlog*>(scratch + tasks * task_bytes);
  for (int i = 0; i < tasks && schedule.steals; ++i) new (&backlogs[i]) Backlog;
  const auto dispatch = [&](absl::FunctionRef<absl::Status(GemmLoop&, int)> work) {
    return engine.RunTasks(tasks, [&](int task) {
      GemmLoop loop(call, gemm, engine.cache(), scratch + task * task_bytes);
      if (schedule.shared_lhs) loop.ShareLhsIn(reinterpret_cast<std::byte*>(backlogs + tasks));
      return work(loop, task);
    });
  };
  if (schedule.shared_lhs) {
    std::atomic<int64_t> next = 0;
    KILN_RETURN_IF_ERROR(dispatch(
        [&](GemmLoop& loop, int) { return ConvertPieces(loop, schedule, call.lhs.lines, next); }));
  }
  return dispatch([&](GemmLoop& loop, int task) {
    WorkStealer blocks(schedule.steals ? backlogs : nullptr, tasks, task,
                       [&](int owner) { return gemm.BlocksOf(owner); });
    while (const std::optional<OutputBlock> block = blocks.Next())
      KILN_RETURN_IF_ERROR(loop.RunBlock(*block));
    return absl::OkStatus();
  });
}

absl::Status RunAndRecord(Engine& engine, const GemmCall& call, PlanCache::Entry& entry,
                          std::byte* scratch) {
  GemmLoop loop(call, entry.gemm, engine.cache(), scratch);
  loop.RecordIn(entry.recording);
  KILN_RETURN_IF_ERROR(loop.RunBlock(entry.gemm.BlocksOf(0)[0]));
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

  std::byte* scratch = nullptr;
  KILN_RETURN_IF_ERROR(FindScratch(call.name(), resources, ScratchBytes(gemm, resources.shares),
                                   cache->scratch(), scratch));

  const int tasks = gemm.schedule().division.tasks;
  if (resources.share >= tasks) return absl::OkStatus();
  if (resources.shares == 0 && tasks > 1) return RunOnThreads(engine, call, gemm, scratch);
  return engine.RunTasks(1, [&](int) {
    if (small != nullptr && entry.recording.Begin(*small, call, gemm, scratch))
      return RunAndRecord(engine, call, entry, scratch);
    return gemm.Run(call, resources.share, engine.cache(), scratch);
  });
}

absl::StatusOr<int64_t> GemmScratchBytes(Engine& engine, const GemmCall& call, int shares) {
  KILN_RETURN_IF_ERROR(CheckShare(call.name(), 0, shares));
  if (call.empty()) return 0;
  PreparedGemm gemm;
  PrepareOn(engine, call.problem(),
            {{shares > 0 ? shares : engine.threads(), shares > 0}, /*caller_owned=*/true}, gemm);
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
  for (const int task : {0, gemm.schedule().division.tasks - 1}) {
    const TaskBlocks blocks = gemm.BlocksOf(task);
    if (blocks.size() == 0) continue;
    for (const int64_t first : {int64_t{0}, blocks.size() - blocks.across()}) {
      KILN_RETURN_IF_ERROR(loop.RunBlock(blocks[first]));
      KILN_RETURN_IF_ERROR(loop.RunBlock(blocks[first + blocks.across() - 1]));
    }
  }
  description.listing = lister.listing();
  return description;
}

}  // namespace kiln
