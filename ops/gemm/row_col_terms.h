#ifndef KILN_OPS_GEMM_ROW_COL_TERMS_H_
#define KILN_OPS_GEMM_ROW_COL_TERMS_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/ops/planner/schedule.h"

namespace kiln {

// A block's values for GemmCall::RowColTerm, in a task's scratch. The packers add to the sums as
// the depth goes by, so they are complete when the epilogue runs.
class RowColTerms {
 public:
  static int64_t Bytes(const Schedule& schedule) {
    return 4 * (3 * schedule.block_rows + schedule.block_cols);
  }

  RowColTerms(const GemmCall& product, const Schedule& schedule, std::byte* scratch)
      : product_(product), schedule_(schedule), lhs_sums_(reinterpret_cast<int32_t*>(scratch)) {}

  // Starts the sums, finds the rows' scales, and points the epilogue's operands at them.
  void Begin(const GemmOperand& lhs, const GemmOperand& rhs, Range rows, Range cols,
             std::array<MatrixRef, kMaxMatrices>& matrices) const;

  // Tells a packer what it must produce or use. `row` counts from the block's first.
  PanelTarget ForLhs(PanelTarget target, int64_t row) const {
    if (schedule_.lhs_format.sums) target.sums = lhs_sums_ + row;
    if (quantizes()) target.multipliers = multipliers() + row;
    return target;
  }
  PanelTarget ForRhs(PanelTarget target) const {
    if (schedule_.rhs_format.sums) target.sums = rhs_sums();
    return target;
  }

 private:
  bool quantizes() const {
    return product_.kind == ProductKind::kInt8 && IsFloat(product_.lhs.dtype);
  }
  int32_t* rhs_sums() const { return lhs_sums_ + schedule_.block_rows; }
  float* scales() const { return reinterpret_cast<float*>(rhs_sums() + schedule_.block_cols); }
  float* multipliers() const { return scales() + schedule_.block_rows; }

  const GemmCall& product_;
  const Schedule& schedule_;
  int32_t* lhs_sums_;
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_ROW_COL_TERMS_H_
