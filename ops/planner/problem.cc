#include "kiln/ops/planner/problem.h"

#include <algorithm>
#include <utility>

#include "kiln/storage/input/row_locator.h"

namespace kiln {

OperandShape::Panels OperandShape::Panels::Of(const PanelFormat& format) {
  if (format.slab_depth != 0) return {};
  return {.dtype = format.dtype,
          .order = format.depth_group == 1 ? CellOrder::kWidthMajor : format.order,
          .sums = format.sums,
          .width = format.width,
          .depth_group = format.depth_group,
          .depth_multiple = std::max(format.depth_multiple, format.depth_group),
          .shift = format.shift};
}

bool OperandShape::Panels::Serve(const PanelFormat& format) const {
  return width != 0 && dtype == format.dtype && depth_group == format.depth_group &&
         order == format.order && shift == format.shift && (sums || !format.sums) &&
         depth_multiple % std::max(format.depth_multiple, 1) == 0;
}

OperandShape OperandShape::Of(const GemmOperand& operand) {
  OperandShape shape = {.dtype = operand.dtype, .lines = operand.lines};
  switch (operand.kind) {
    case InputKind::kStrided:
      // A stride that is never taken must not make two problems differ.
      shape.line_stride = operand.lines > 1 ? operand.line_stride : 0;
      shape.depth_stride = operand.depth > 1 ? operand.depth_stride : 1;
      break;
    case InputKind::kPacked:
      shape.quant = operand.packed->quant;
      shape.form = shape.quant.empty() ? OperandForm::kPanels : OperandForm::kQuantizedWeights;
      if (shape.form == OperandForm::kPanels) shape.panels = Panels::Of(operand.packed->format);
      break;
    case InputKind::kQuantized:
      shape.form = OperandForm::kQuantizedRows;
      break;
    case InputKind::kVirtual:
      shape.form = OperandForm::kVirtual;
      if (const RowLocator* locator = operand.source->locator()) {
        shape.form = operand.staged != nullptr ? OperandForm::kStagedImage : OperandForm::kLocated;
        shape.depth_stride = locator->step_bytes() / BytesOf(operand.dtype);
        shape.serves_bytes = locator->serves_bytes();
        if (operand.staged != nullptr) shape.staged = operand.staged->size();
      }
      break;
  }
  return shape;
}

Problem Problem::Transposed() const {
  Problem other = *this;
  std::swap(other.lhs, other.rhs);
  other.batch_shares_rhs = false;
  for (MatrixShape& shape : other.epilogue.matrices) std::swap(shape.rows, shape.columns);
  return other;
}

}  // namespace kiln
