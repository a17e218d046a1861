#include "kiln/ops/planner/cost_model.h"

#include <algorithm>

namespace kiln {
namespace {

double Real(int64_t count) { return static_cast<double>(count); }

double CyclesPerElement(const CoreModel& core, const OperandShape& operand, Access access,
                        double expanding_cycles) {
  if (GathersRows(access)) return operand.depth_stride == 1 ? 0 : core.strided_gather_cycles;
  if (!Converts(access)) return 0;
  if (operand.form == OperandForm::kQuantizedWeights) return expanding_cycles;
  if (operand.form == OperandForm::kPanels) return core.extracting_cycles;
  const bool scattered = operand.form == OperandForm::kStrided && operand.line_stride != 1 &&
                         operand.depth_stride != 1;
  return scattered ? core.strided_packing_cycles : core.packing_cycles;
}

}  // namespace

// A tile's step is bound by its products, its loads, one product's latency, or the RHS from L2.
double StepCycles(const Draft& draft, int panels, int max_rows) {
  const CoreModel& core = draft.core;
  const int lanes = draft.family.lanes;
  const double tiles = Real(CeilDiv(draft.m, max_rows));
  const double rows = Real(draft.m) / tiles;
  const auto strip = [&](int64_t cols) {
    if (cols == 0) return 0.0;
    const double vectors = Real(CeilDiv(cols, lanes));
    const double loading = (rows + vectors) / core.loads_per_cycle;
    return tiles * (std::max({rows * vectors / core.products_per_cycle, loading,
                              core.product_latency, vectors * lanes / core.l2_elements_per_cycle}) +
                    loading * core.cycles_per_hidden_load);
  };
  const int64_t cols = int64_t{panels} * kPanelWidth;
  return Real(draft.n / cols) * strip(cols) + strip(draft.n % cols);
}

double LhsFetchCycles(const Draft& draft) {
  return Real(draft.m) * Real(draft.k) *
         CyclesPerElement(draft.core, draft.problem.lhs, draft.schedule.lhs,
                          draft.core.lhs_expanding_cycles);
}

double RhsFetchCycles(const Draft& draft) {
  const CoreModel& core = draft.core;
  return Real(draft.n) * Real(draft.k) *
         (draft.schedule.tile.b_layout == TileKey::BLayout::kColumns
              ? core.transposing_cycles
              : CyclesPerElement(core, draft.problem.rhs, draft.schedule.rhs,
                                 core.rhs_expanding_cycles));
}

double ProductCycles(const Draft& draft) {
  const TileKey& tile = draft.schedule.tile;
  const double scattering =
      draft.problem.output_is_strided() ? draft.core.cycles_per_scattered_output : 0;
  return draft.steps() * StepCycles(draft, tile.panels(), tile.rows) +
         scattering * Real(draft.m) * Real(draft.n) + LhsFetchCycles(draft) + RhsFetchCycles(draft);
}

// A cut between rows makes each block fetch the RHS again, and one between columns the LHS. So a
// few ways to cut are tried, for the one in which the busiest task ends first.
void DivideAmongTasks(Draft& draft, int threads) {
  const CoreModel& core = draft.core;
  Schedule& s = draft.schedule;
  const int64_t batch = draft.problem.batch;
  const double work = ProductCycles(draft) + Real(draft.m) * Real(draft.n) * core.cycles_per_output;
  s.tasks =
      static_cast<int>(std::clamp<double>(Real(batch) * work / core.cycles_per_task, 1, threads));
  if (draft.tuning.tasks > 0) s.tasks = std::min(draft.tuning.tasks, threads);
  if (s.tasks == 1) return;

  const double lhs_cost =
      LhsFetchCycles(draft) +
      Real(draft.m) * (draft.steps() * core.lhs_reread_cycles + core.shared_row_cycles);
  const double rhs_cost =
      RhsFetchCycles(draft) + Real(draft.n) * draft.steps() * core.rhs_reread_cycles;
  const int64_t row_units = CeilDiv(draft.m, draft.row_unit());
  const int64_t col_units = CeilDiv(draft.n, draft.col_unit());
  const auto busiest_task = [&](int64_t row_blocks, int64_t col_blocks) {
    const double rows = Real(CeilDiv(row_units, row_blocks)) / Real(row_units);
    const double cols = Real(CeilDiv(col_units, col_blocks)) / Real(col_units);
    return Real(CeilDiv(batch * row_blocks * col_blocks, s.tasks)) *
           (work * rows * cols + lhs_cost * rows + rhs_cost * cols);
  };
  const int64_t fewest_rows = CeilDiv(draft.m, s.block_rows);
  const int64_t fewest_cols = CeilDiv(draft.n, s.block_cols);
  int64_t row_blocks = fewest_rows;
  int64_t col_blocks = fewest_cols;
  for (int64_t rows = fewest_rows; rows <= std::min(row_units, fewest_rows + s.tasks); ++rows) {
    const int64_t most_cols = fewest_cols + 2 * s.tasks / (rows - fewest_rows + 1);
    for (int64_t cols = fewest_cols; cols <= std::min(col_units, most_cols); ++cols) {
      if (busiest_task(rows, cols) >=
          core.further_cut_threshold * busiest_task(row_blocks, col_blocks))
        continue;
      row_blocks = rows;
      col_blocks = cols;
    }
  }
  s.block_rows = CeilDiv(row_units, row_blocks) * draft.row_unit();
  s.block_cols = CeilDiv(col_units, col_blocks) * draft.col_unit();
  s.chunk_rows = EvenPiece(s.block_rows, s.chunk_rows, draft.row_unit());
  s.tasks = static_cast<int>(std::min<int64_t>(
      s.tasks, batch * CeilDiv(draft.m, s.block_rows) * CeilDiv(draft.n, s.block_cols)));
}

}  // namespace kiln
