#include "kiln/ops/planner/cost_model.h"

#include <algorithm>

namespace kiln {
namespace {

double CyclesPerElement(const CoreModel& core, const OperandShape& operand, Access access,
                        double expanding_cycles) {
  if (GathersRows(access)) return operand.depth_stride == 1 ? 0 : core.strided_gather_cycles;
  if (!Converts(access)) return 0;
  if (access == Access::kQuantizing) return core.quantizing_cycles;
  if (operand.form == OperandForm::kQuantizedWeights) return expanding_cycles;
  if (operand.form == OperandForm::kPanels) return core.extracting_cycles;
  const bool scattered = operand.form == OperandForm::kStrided && operand.line_stride != 1 &&
                         operand.depth_stride != 1;
  return scattered ? core.strided_packing_cycles : core.packing_cycles;
}

// For each output. One store serves four rows of a contiguous column, or two. An image's patches
// get no credit for that, since filling panels across them costs more than is counted.
double ScatteringCycles(const Draft& draft) {
  const TileKey& tile = draft.schedule.tile;
  if (!tile.epilogue.matrices[0].has_contiguous_f32_columns() || tile.gathered ||
      draft.problem.rhs.form != OperandForm::kStrided)
    return draft.core.cycles_per_scattered_output;
  const int stores = tile.rows / 4 + (tile.rows % 4 + 1) / 2;
  return draft.core.cycles_per_column_store * stores / tile.rows;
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
         (draft.schedule.tile.transposes()
              ? core.transposing_cycles
              : CyclesPerElement(core, draft.problem.rhs, draft.schedule.rhs,
                                 core.rhs_expanding_cycles));
}

double ProductCycles(const Draft& draft) {
  const TileKey& tile = draft.schedule.tile;
  const double scattering = draft.problem.output_is_strided() ? ScatteringCycles(draft) : 0;
  const double tile_rows = Real(draft.m) * Real(CeilDiv(draft.n, tile.cols));
  return draft.steps() * StepCycles(draft, tile.panels(), tile.rows) +
         tile_rows * draft.core.cycles_per_tile_row + scattering * Real(draft.m) * Real(draft.n) +
         LhsFetchCycles(draft) + RhsFetchCycles(draft);
}

}  // namespace kiln
