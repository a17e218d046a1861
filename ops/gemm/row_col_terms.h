#ifndef KILN_OPS_GEMM_ROW_COL_TERMS_H_
#define KILN_OPS_GEMM_ROW_COL_TERMS_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/gemm/gemm_call.h"
#include "kiln/ops/planner/schedule.h"

namespace kiln {

// The values of GemmCall::RowColTerm, in scratch. The packers add to the sums as the depth goes by,
// so they are complete when the epilogue runs.

using EpilogueMatrices = std::array<MatrixRef, kMaxMatrices>;

class RowTerms {
 public:
  static int64_t Bytes(int64_t rows) { return 3 * (4 * rows); }

  // The scratch holds the terms of these rows.
  RowTerms(const GemmCall& product, const Schedule& schedule, Range rows, std::byte* scratch)
      : product_(product),
        schedule_(schedule),
        rows_(rows),
        sums_(reinterpret_cast<int32_t*>(scratch)) {}

  // Starts the sums of some of them, and finds their scales.
  void Begin(const GemmOperand& lhs, Range rows, const EpilogueMatrices& matrices) const;
  // Points the epilogue's operands at the terms.
  void Supply(EpilogueMatrices& matrices) const;

  // Tells the packer of the rows from this one on what it must produce or use.
  PanelTarget For(PanelTarget target, int64_t row) const {
    if (schedule_.lhs_format.sums) target.sums = sums_ + (row - rows_.begin);
    if (quantizes()) target.multipliers = multipliers() + (row - rows_.begin);
    return target;
  }

 private:
  bool quantizes() const {
    return product_.kind == ProductKind::kInt8 && IsFloat(product_.lhs.dtype);
  }
  float* scales() const { return reinterpret_cast<float*>(sums_ + rows_.size()); }
  float* multipliers() const { return scales() + rows_.size(); }

  const GemmCall& product_;
  const Schedule& schedule_;
  Range rows_;
  int32_t* sums_;
};

class ColumnTerms {
 public:
  static int64_t Bytes(int64_t cols) { return 4 * cols; }

  ColumnTerms(const GemmCall& product, const Schedule& schedule, std::byte* scratch)
      : product_(product), schedule_(schedule), sums_(reinterpret_cast<int32_t*>(scratch)) {}

  // Starts the sums of a block's columns, and points the epilogue's operands at them.
  void Begin(const GemmOperand& rhs, Range cols, EpilogueMatrices& matrices) const;

  PanelTarget For(PanelTarget target) const {
    if (schedule_.rhs_format.sums) target.sums = sums_;
    return target;
  }

 private:
  const GemmCall& product_;
  const Schedule& schedule_;
  int32_t* sums_;
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_ROW_COL_TERMS_H_
