#include "kiln/ops/conv/parts/work_units.h"

#include <cmath>
#include <new>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/thread_state.h"
#include "kiln/ops/gemm/plan_cache.h"
#include "kiln/ops/runtime/scratch.h"
#include "kiln/ops/runtime/work_stealing.h"

namespace kiln {
namespace {

// They take about as long as handing work to another thread does.
constexpr double kMultiplicationsPerTask = 1 << 18;
// Threads differ in speed, so the others wait for about this much of the slowest one's last unit.
constexpr double kIdleShareOfUnit = 0.1;

// A task's list for WorkStealer.
struct UnitStretch : Range {
  int64_t operator[](int64_t index) const { return begin + index; }
};

}  // namespace

WorkGrid::Cut WorkGrid::CutFor(const Engine& engine, int shares) const {
  const int tasks = static_cast<int>(std::clamp<double>(multiplications / kMultiplicationsPerTask,
                                                        1, shares > 0 ? shares : engine.threads()));
  const Cut fewest = {tasks, CeilDiv(rows.extent, rows.most), CeilDiv(cols.extent, cols.most)};
  if (tasks == 1) return fewest;
  const auto size = [](const Side& side, int64_t pieces) {
    return static_cast<double>(CeilDiv(side.extent, pieces)) + side.overhead;
  };
  Cut best = fewest;
  double least_time = INFINITY;
  const int64_t most_col_pieces = std::min(cols.extent, fewest.col_pieces + int64_t{4} * tasks);
  for (int64_t col_pieces = fewest.col_pieces; col_pieces <= most_col_pieces; ++col_pieces) {
    const int64_t across = products * col_pieces;
    const int64_t fewest_turns = CeilDiv(across * fewest.row_pieces, tasks);
    for (const int64_t turns : {fewest_turns, fewest_turns + 1, fewest_turns + 3}) {
      const int64_t row_pieces = std::min(rows.extent, turns * tasks / across);
      const double time = (static_cast<double>(CeilDiv(across * row_pieces, tasks)) +
                           (shares > 0 ? 0 : kIdleShareOfUnit)) *
                          size(rows, row_pieces) * size(cols, col_pieces);
      if (time >= least_time) continue;
      least_time = time;
      best = {static_cast<int>(std::min<int64_t>(tasks, across * row_pieces)), row_pieces,
              col_pieces};
    }
  }
  return best;
}

int64_t WorkUnits::ScratchBytes(int shares) const {
  return kScratchAlignment + (shares > 0 ? 1 : tasks) * (task_bytes + int64_t{sizeof(Backlog)});
}

absl::Status RunWorkUnits(Engine& engine, const char* call, const WorkUnits& units,
                          const Resources& resources,
                          absl::FunctionRef<absl::Status(NextUnit, std::byte*)> task) {
  const Borrowed<PlanCache> cache;  // The scratch of products, which is likely to be in cache.
  std::byte* scratch = nullptr;
  KILN_RETURN_IF_ERROR(FindScratch(call, resources, units.ScratchBytes(resources.shares),
                                   cache->scratch(), scratch));
  if (resources.share >= units.tasks) return absl::OkStatus();

  const int tasks = resources.shares > 0 ? 1 : units.tasks;
  auto* const backlogs = reinterpret_cast<Backlog*>(scratch + tasks * units.task_bytes);
  for (int i = 0; i < tasks; ++i) new (&backlogs[i]) Backlog;
  return engine.RunTasks(tasks, [&](int index) {
    WorkStealer work(backlogs, tasks, index, [&](int owner) {
      return UnitStretch{NthPiece(units.count, units.tasks, resources.share + owner)};
    });
    return task([&] { return work.Next(); }, scratch + index * units.task_bytes);
  });
}

}  // namespace kiln
