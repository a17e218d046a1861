#include "kiln/ops/conv/parts/work_units.h"

#include <atomic>
#include <cmath>
#include <new>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/platform/thread_state.h"
#include "kiln/ops/gemm/plan_cache.h"
#include "kiln/ops/runtime/resource_checks.h"

namespace kiln {
namespace {

// They take about as long as handing work to another thread does.
constexpr double kMultiplicationsPerTask = 1 << 18;
// Threads differ in speed, so the others wait for about this much of the slowest one's last unit.
constexpr double kIdleShareOfUnit = 0.1;

// A task's stretch of the units. It takes them from the front, and other tasks from the back, so a
// thread has much the same ones in every call.
struct alignas(kCacheLineBytes) UnitsLeft {
  Range stretch;
  std::atomic<int64_t> taken = 0;
  std::atomic<int64_t> stolen = 0;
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

// With room to align it.
int64_t WorkUnits::ScratchBytes(int shares) const {
  return kCacheLineBytes + (shares > 0 ? 1 : tasks) * (task_bytes + int64_t{sizeof(UnitsLeft)});
}

absl::Status RunWorkUnits(Engine& engine, const char* call, const WorkUnits& units,
                          const Resources& resources,
                          absl::FunctionRef<absl::Status(NextUnit, std::byte*)> task) {
  const int64_t bytes = units.ScratchBytes(resources.shares);
  const Borrowed<PlanCache> cache;  // The scratch of products, which is likely to be in cache.
  std::byte* scratch = resources.scratch.data();
  if (scratch == nullptr) {
    KILN_RETURN_IF_ERROR(cache->scratch().Ensure(bytes));
    scratch = cache->scratch().data();
  } else {
    KILN_RETURN_IF_ERROR(CheckScratch(call, resources, bytes));
    scratch += -reinterpret_cast<uintptr_t>(scratch) % kCacheLineBytes;
  }
  if (resources.share >= units.tasks) return absl::OkStatus();

  const int tasks = resources.shares > 0 ? 1 : units.tasks;
  auto* const left = reinterpret_cast<UnitsLeft*>(scratch + tasks * units.task_bytes);
  for (int i = 0; i < tasks; ++i)
    new (&left[i]) UnitsLeft{NthPiece(units.count, units.tasks, resources.share + i)};
  return engine.RunTasks(tasks, [&](int index) {
    int64_t own = 0;
    int distance = 0;  // It doubles, since looking at every other task would take too long.
    const auto next = [&]() -> std::optional<int64_t> {
      for (; distance < tasks; distance = std::max(1, 2 * distance)) {
        auto& [stretch, taken, stolen] = left[(index + distance) % tasks];
        if (taken.load(std::memory_order_relaxed) >= stretch.size()) continue;
        if (taken++ >= stretch.size()) continue;
        return distance == 0 ? stretch.begin + own++ : stretch.end - ++stolen;
      }
      return std::nullopt;
    };
    return task(next, scratch + index * units.task_bytes);
  });
}

}  // namespace kiln
