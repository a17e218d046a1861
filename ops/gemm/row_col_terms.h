#ifndef KILN_OPS_GEMM_ROW_COL_TERMS_H_
#define KILN_OPS_GEMM_ROW_COL_TERMS_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/ops/planner/schedule.h"

namespace kiln {

// A block's values for Product::LineTerm, in a task's scratch. The packers add to the sums as the
// depth goes by, so they are complete when the epilogue runs.
class LineTerms {
 public:
  static int64_t Bytes(const Schedule& schedule) {
    return 4 * (3 * schedule.block_rows + schedule.block_cols);
  }

  LineTerms(const Product& product, const Schedule& schedule, std::byte* scratch)
      : product_(product), schedule_(schedule), left_sums_(reinterpret_cast<int32_t*>(scratch)) {}

  // Starts the sums, finds the rows' scales, and points the epilogue's operands at them.
  void Begin(const Side& left, const Side& right, Range rows, Range cols,
             std::array<MatrixRef, kMaxMatrices>& matrices) const;

  // Tells a packer what it must produce or use. `row` counts from the block's first.
  PanelTarget ForLeft(PanelTarget target, int64_t row) const {
    if (schedule_.left_format.sums) target.sums = left_sums_ + row;
    if (quantizes()) target.multipliers = multipliers() + row;
    return target;
  }
  PanelTarget ForRight(PanelTarget target) const {
    if (schedule_.right_format.sums) target.sums = right_sums();
    return target;
  }

 private:
  bool quantizes() const {
    return product_.kind == ProductKind::kInt8 && IsFloat(product_.left.dtype);
  }
  int32_t* right_sums() const { return left_sums_ + schedule_.block_rows; }
  float* scales() const { return reinterpret_cast<float*>(right_sums() + schedule_.block_cols); }
  float* multipliers() const { return scales() + schedule_.block_rows; }

  const Product& product_;
  const Schedule& schedule_;
  int32_t* left_sums_;
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_ROW_COL_TERMS_H_
