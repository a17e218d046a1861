// A cut between rows makes each side fetch the RHS again, and one between columns the LHS. So every
// number of bands is tried, for the one in which the busiest task ends first.

#include "kiln/ops/planner/sharing_out.h"

#include <algorithm>
#include <limits>

#include "kiln/ops/planner/cost_model.h"

namespace kiln {
namespace {

// In cycles, for the whole of one product.
struct CutCosts {
  // Of a rectangle that has these parts of a product's rows and columns. With more than all its
  // rows, it reaches into further products, which fetch their RHS again unless they share it.
  double Of(double rows, double cols) const {
    return arithmetic * rows * cols + lhs * rows +
           rhs * cols * (rhs_is_shared ? 1 : std::max(1.0, rows));
  }

  double arithmetic;
  double lhs;  // To fetch it once.
  double rhs;
  bool rhs_is_shared;
};

CutCosts CutCostsOf(const Draft& draft, bool shared_lhs) {
  const CoreModel& core = draft.core;
  const double lhs_fetch = LhsFetchCycles(draft);
  const double rhs_fetch = RhsFetchCycles(draft);
  const double m = Real(draft.m);
  const double n = Real(draft.n);
  const double streaming =
      draft.streams_rhs_panels() ? Real(draft.RhsBytes(draft.k)) * core.dram_cycles_per_byte : 0;
  return {ProductCycles(draft) - lhs_fetch - rhs_fetch + m * n * core.cycles_per_output,
          (shared_lhs ? 0 : lhs_fetch) +
              m * (draft.steps() * core.lhs_reread_cycles + core.shared_row_cycles),
          rhs_fetch + n * std::max(draft.steps() * core.rhs_reread_cycles, streaming),
          draft.schedule.columns_outermost};
}

int UsefulTasks(const Draft& draft) {
  const Workers& workers = draft.workers;
  if (workers.count == 1) return 1;
  if (draft.tuning.tasks > 0) return std::min(draft.tuning.tasks, workers.count);
  const CutCosts costs = CutCostsOf(draft, /*shared_lhs=*/false);
  // Streaming the RHS overlaps the arithmetic.
  const double work =
      Real(draft.problem.batch) *
      (std::max(costs.arithmetic + RhsFetchCycles(draft), costs.rhs) + LhsFetchCycles(draft));
  const double least =
      workers.are_shares ? draft.core.cycles_per_share : draft.core.cycles_per_task;
  return static_cast<int>(std::clamp<double>(work / least, 1, workers.count));
}

// A larger LHS has rows enough for each task to convert its own.
bool MayShareLhs(const Draft& draft, int tasks) {
  return !draft.workers.are_shares && Converts(draft.schedule.lhs) &&
         Real(draft.problem.batch) * Real(draft.m) * Real(draft.LhsBytes(draft.k)) <=
             Real(tasks) * Real(draft.ShareOfL2(draft.core.shared_lhs_share_of_l2));
}

// The rows of the tallest band that has this many tasks, in units.
int64_t BandUnits(const TaskDivision& d, int band_tasks) {
  return d.row_units / d.tasks * band_tasks + CeilDiv(d.row_units % d.tasks * band_tasks, d.tasks);
}

double BusiestTaskCycles(const Draft& draft, const TaskDivision& d, const CutCosts& costs) {
  const auto cycles = [&](int band_tasks) {
    const double rows = Real(BandUnits(d, band_tasks)) * Real(d.unit_rows) / Real(draft.m);
    const double cols = Real(CeilDiv(d.col_units, band_tasks) * d.unit_cols) / Real(draft.n);
    return costs.Of(std::min(rows, Real(draft.problem.batch)), std::min(cols, 1.0));
  };
  const int fewest = d.tasks / d.bands;
  return d.tasks % d.bands == 0 ? cycles(fewest) : std::max(cycles(fewest), cycles(fewest + 1));
}

}  // namespace

double DivideAmongTasks(Draft& draft) {
  const CoreModel& core = draft.core;
  Schedule& s = draft.schedule;
  TaskDivision d = {.unit_rows = draft.row_unit(),
                    .unit_cols = draft.col_unit(),
                    .row_units = draft.problem.batch * CeilDiv(draft.m, draft.row_unit()),
                    .col_units = CeilDiv(draft.n, draft.col_unit())};
  s.division = d;
  s.shared_lhs = false;
  draft.task_rows = draft.m;
  draft.task_cols = draft.n;
  const int most_tasks = UsefulTasks(draft);
  if (most_tasks == 1) return 0;

  double best = std::numeric_limits<double>::infinity();
  for (const bool shared_lhs : {false, true}) {
    if (shared_lhs && !MayShareLhs(draft, most_tasks)) break;
    const CutCosts costs = CutCostsOf(draft, shared_lhs);
    const double converting = Real(draft.problem.batch) * LhsFetchCycles(draft) / most_tasks;
    const double before = shared_lhs ? converting + core.cycles_per_dispatch : 0;
    for (d.bands = 1; d.bands <= std::min<int64_t>(most_tasks, d.row_units); ++d.bands) {
      for (const int tasks : {most_tasks, most_tasks - most_tasks % d.bands}) {
        d.tasks = static_cast<int>(std::min<int64_t>(tasks, d.bands * d.col_units));
        const double cycles = before + BusiestTaskCycles(draft, d, costs);
        if (cycles >= core.other_division_threshold * best) continue;
        best = cycles;
        s.division = d;
        s.shared_lhs = shared_lhs && d.tasks > d.bands;
      }
    }
  }
  d = s.division;
  const auto most_in_band = static_cast<int>(CeilDiv(d.tasks, d.bands));
  draft.task_rows =
      std::min(BandUnits(d, most_in_band), CeilDiv(draft.m, d.unit_rows)) * d.unit_rows;
  draft.task_rows = std::min(draft.task_rows, draft.m);
  draft.task_cols = std::min(draft.n, CeilDiv(d.col_units, d.tasks / d.bands) * d.unit_cols);
  return best;
}

void CutBlocksForStealing(Draft& draft) {
  const CoreModel& core = draft.core;
  Schedule& s = draft.schedule;
  const TaskDivision& d = s.division;
  if (d.tasks == 1 || draft.workers.are_shares) return;
  // Quantised rows stay in scratch from one block to the next, if they are all there at once.
  const bool keeps_lhs = s.lhs == Access::kQuantizing && s.depth_block >= draft.k;
  CutCosts costs = CutCostsOf(draft, s.shared_lhs || keeps_lhs);
  // One thread usually runs both sides of such a cut.
  costs.lhs += Real(draft.m) * (core.cut_row_cycles - core.shared_row_cycles);
  const auto blocks = [&](int64_t rows, int64_t cols) {
    return Real(CeilDiv(draft.task_rows, rows)) * Real(CeilDiv(draft.task_cols, cols));
  };
  const auto cycles = [&](int64_t rows, int64_t cols) {
    const double down = Real(CeilDiv(draft.task_rows, rows));
    const double across = Real(CeilDiv(draft.task_cols, cols));
    return down * across *
           (core.cycles_per_block + costs.Of(Real(draft.task_rows) / Real(draft.m) / down,
                                             Real(draft.task_cols) / Real(draft.n) / across));
  };
  const double products = std::max(1.0, Real(draft.problem.batch) / d.bands);
  const double most_cycles = cycles(s.block_rows, s.block_cols) * (1 + core.stealing_overhead);
  const double wanted =
      std::min(core.blocks_per_task, products * most_cycles / core.stolen_block_cycles);
  s.steals = wanted >= core.fewest_blocks_to_steal;
  while (s.steals && products * blocks(s.block_rows, s.block_cols) < wanted) {
    const int64_t rows =
        EvenPiece(draft.task_rows, s.block_rows / 2 + d.unit_rows / 2, d.unit_rows);
    const int64_t cols =
        EvenPiece(draft.task_cols, s.block_cols / 2 + d.unit_cols / 2, d.unit_cols);
    const bool may_cut_rows = rows < s.block_rows && draft.tuning.block_rows <= 0;
    // Memory serves rows of the RHS well only in long stretches.
    const bool may_cut_cols =
        cols < s.block_cols && draft.tuning.block_cols <= 0 && !draft.streams_rhs_rows;
    const double by_rows = may_cut_rows ? cycles(rows, s.block_cols) : 2 * most_cycles;
    const double by_cols = may_cut_cols ? cycles(s.block_rows, cols) : 2 * most_cycles;
    if (std::min(by_rows, by_cols) > most_cycles) break;
    (by_rows < by_cols ? s.block_rows : s.block_cols) = by_rows < by_cols ? rows : cols;
  }
  s.chunk_rows = EvenPiece(s.block_rows, s.chunk_rows, d.unit_rows);
}

}  // namespace kiln
