#ifndef KILN_OPS_PLANNER_DRAFT_H_
#define KILN_OPS_PLANNER_DRAFT_H_

#include <algorithm>
#include <cstdint>

#include "kiln/core/base/arithmetic.h"
#include "kiln/ops/planner/core_model.h"
#include "kiln/ops/planner/planner.h"

namespace kiln {

// What bounds a product's speed.
enum class Regime : uint8_t {
  kOneRow,    // Bringing the RHS. Each of its values is used once.
  kFewRows,   // Mostly that, with arithmetic that can hide behind it.
  kManyRows,  // Arithmetic, if the cache blocks are right.
};

// A schedule in the making, for one orientation of a problem, with all that decides it.
struct Draft {
  const Problem& problem;
  const KernelFamily& family;
  const CpuFacts& cpu;
  const Workers workers;
  const Tuning& tuning;
  const CoreModel& core = ModelOf(cpu.microarchitecture);
  const int64_t m = problem.lhs.lines;
  const int64_t n = problem.rhs.lines;
  const int64_t k = problem.depth;
  const Regime regime =
      m == 1 ? Regime::kOneRow : (m <= core.few_rows ? Regime::kFewRows : Regime::kManyRows);

  Schedule schedule = {};
  // The RHS is a large row-major matrix that is read in place, a few of its rows at a time.
  bool streams_rhs_rows = false;
  // The most of one product that a task has.
  int64_t task_rows = m;
  int64_t task_cols = n;

  // Of one row or column, as the microkernel reads it.
  int64_t LhsBytes(int64_t depth) const { return schedule.tile.BytesOfA(depth); }
  int64_t RhsBytes(int64_t depth) const {
    return schedule.rhs == Access::kQuantizedWeights ? schedule.tile.BytesOfB(depth) / kPanelWidth
                                                     : depth * BytesOf(schedule.rhs_format.dtype);
  }
  int64_t ShareOfL2(double share) const {
    return static_cast<int64_t>(static_cast<double>(cpu.l2_bytes) * share);
  }

  bool rhs_is_prepacked() const {
    return schedule.rhs == Access::kPanels || schedule.rhs == Access::kQuantizedWeights;
  }
  // Whether prepacked panels come from memory.
  bool streams_rhs_panels() const {
    // A quantised matrix is one of a model's many, so it comes from memory however small it is.
    if (TraitsOf(problem.kind).quantized) return rhs_is_prepacked();
    return rhs_is_prepacked() && static_cast<double>(n) * static_cast<double>(RhsBytes(k)) >
                                     static_cast<double>(ShareOfL2(core.cached_rhs_share_of_l2));
  }
  bool quantizes_lhs() const {
    return TraitsOf(problem.kind).quantized ||
           (IsFloat(problem.lhs.dtype) && !IsFloat(family.a_type));
  }
  // Matrix instructions load whole rows, and quantising takes one row's scale at a time.
  bool needs_plain_rows() const { return family.recipe == Recipe::kTileMatrix || quantizes_lhs(); }
  // Rows in a panel of the LHS, if it is read from prepacked panels, and else 1.
  int lhs_panel_rows() const {
    return schedule.lhs == Access::kPanels ? problem.lhs.panels.width : 1;
  }
  // Blocks and chunks start at a tile, and at a panel of the LHS.
  int64_t row_unit() const { return lhs_panel_rows() > 1 ? lhs_panel_rows() : schedule.tile.rows; }
  int64_t col_unit() const { return int64_t{schedule.tile.panels()} * kPanelWidth; }
  // The depth that cache blocks are sized for, once KC is chosen.
  int64_t sizing_depth() const {
    return std::max(core.least_sizing_depth, std::min(k, schedule.depth_block));
  }
  double steps() const { return static_cast<double>(k) / family.depth_group(); }
};

// The size of the fewest equal pieces, in whole units, that cover `total` and stay within `limit`.
inline int64_t EvenPiece(int64_t total, int64_t limit, int64_t unit) {
  const int64_t units = std::max<int64_t>(1, CeilDiv(total, unit));
  return CeilDiv(units, CeilDiv(units, std::max<int64_t>(1, limit / unit))) * unit;
}

inline int64_t TunedOr(int64_t tuned, int64_t planned) { return tuned > 0 ? tuned : planned; }

}  // namespace kiln

#endif  // KILN_OPS_PLANNER_DRAFT_H_
