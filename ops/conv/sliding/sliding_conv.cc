#include "kiln/ops/conv/sliding/sliding_conv.h"

#include <optional>
#include <string>

#include "absl/hash/hash.h"
#include "absl/strings/str_cat.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/jit/runtime/kernel_lister.h"
#include "kiln/ops/conv/parts/work_units.h"
#include "kiln/ops/conv/sliding/sliding_loop.h"
#include "kiln/ops/conv/sliding/sliding_schedule.h"
#include "kiln/ops/runtime/resource_checks.h"
#include "kiln/ops/runtime/verbose.h"
#include "kiln/storage/tensor/blob.h"

namespace kiln {
namespace {

// A fast task can take these from a slow one.
constexpr int64_t kPartsPerTask = 8;

SlidingSchedule ScheduleSliding(const Engine& engine, const SlidingCall& call, int shares) {
  return {call, engine.Family(ProductKind::kF32), shares > 0 ? shares : engine.threads(),
          /*all_threads=*/shares > 0};
}

// A unit of work is an even part of the outputs, since the pieces themselves differ in size.
WorkUnits PartsOf(const SlidingSchedule& schedule, int shares) {
  const int64_t per_task = schedule.tasks > 1 && shares == 0 ? kPartsPerTask : 1;
  return {schedule.tasks * per_task, schedule.tasks, schedule.scratch_bytes};
}

std::string SummarizeSliding(const Engine& engine, const SlidingCall& call,
                             const SlidingSchedule& schedule) {
  return absl::StrCat(schedule.Describe(call), " ISA: ", engine.isa().reason);
}

}  // namespace

absl::Status RunSliding(Engine& engine, const SlidingCall& call, const Resources& resources) {
  KILN_RETURN_IF_ERROR(CheckShare("Conv", resources.share, resources.shares));
  if (call.empty()) return absl::OkStatus();
  const SlidingSchedule schedule = ScheduleSliding(engine, call, resources.shares);
  ReportPlanIfNew(engine,
                  absl::HashOf(schedule.extents, schedule.piece, call.filter.depth, schedule.tasks,
                               schedule.scratch_bytes),
                  [&] { return SummarizeSliding(engine, call, schedule); });
  const WorkUnits parts = PartsOf(schedule, resources.shares);
  const auto find = [&](const SlidingKey& key) { return engine.cache().FindSliding(key); };
  return RunWorkUnits(engine, "Conv", parts, resources, [&](NextUnit next, std::byte* scratch) {
    const SlidingLoop::Means means = {find, engine.cache(), scratch};
    SlidingLoop loop(call, schedule, means);
    while (const std::optional<int64_t> part = next())
      KILN_RETURN_IF_ERROR(loop.RunPieces(schedule.PiecesOf(*part, parts.count)));
    return absl::OkStatus();
  });
}

absl::StatusOr<int64_t> SlidingScratchBytes(Engine& engine, const SlidingCall& call, int shares) {
  KILN_RETURN_IF_ERROR(CheckShare("Conv", 0, shares));
  if (call.empty()) return 0;
  return PartsOf(ScheduleSliding(engine, call, shares), shares).ScratchBytes(shares);
}

absl::StatusOr<Description> DescribeSliding(Engine& engine, const SlidingCall& call) {
  if (call.empty()) return Description{.summary = "The output is empty, so no kernel runs."};
  const SlidingSchedule schedule = ScheduleSliding(engine, call, /*shares=*/0);
  Description description = {.summary = SummarizeSliding(engine, call, schedule)};
  if (engine.isa().isa == Isa::kPortable) return description;

  KILN_ASSIGN_OR_RETURN(Blob scratch, Blob::Allocate(schedule.scratch_bytes));
  KernelLister lister(engine.isa().isa);
  const auto list = [&](const SlidingKey& key) { return lister.FindSliding(key); };
  const SlidingLoop::Means means = {list, lister, scratch.data(), /*query_only=*/true};
  SlidingLoop loop(call, schedule, means);
  // Pieces differ at the edges, so a few from each end show the usual kernels.
  constexpr int64_t kPiecesAtEachEnd = 16;
  const int64_t first = std::min(schedule.pieces, kPiecesAtEachEnd);
  KILN_RETURN_IF_ERROR(loop.RunPieces({0, first}));
  KILN_RETURN_IF_ERROR(
      loop.RunPieces({std::max(first, schedule.pieces - kPiecesAtEachEnd), schedule.pieces}));
  description.listing = lister.listing();
  return description;
}

}  // namespace kiln
