#include "kiln/ops/epilogue/operand_store.h"

#include <utility>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/ops/epilogue/epilogue_steps.h"
#include "kiln/ops/pack/relayout.h"

namespace kiln {

absl::Status OperandStore::Adopt(Operand& operand) {
  if (!operand.is_view()) return absl::OkStatus();
  const Layout layout = operand.view().layout();
  KILN_ASSIGN_OR_RETURN(const LayoutSpan span, layout.Span());
  if (span.bytes.empty()) return absl::OkStatus();
  if (operand.view().data() == nullptr)
    return absl::InvalidArgumentError("An operand of the plan is null.");
  KILN_ASSIGN_OR_RETURN(const Layout dense, Layout::Contiguous(layout.dtype, layout.shape()));
  KILN_ASSIGN_OR_RETURN(const LayoutSpan dense_span, dense.Span());
  KILN_ASSIGN_OR_RETURN(Blob copy, Blob::Allocate(dense_span.bytes.size()));
  const MutableView values(copy.data(), dense);
  KILN_RETURN_IF_ERROR(Relayout(operand.view(), values));
  operand = values;
  copies_.push_back(std::move(copy));
  return absl::OkStatus();
}

absl::Status OperandStore::Adopt(const char* call, int64_t columns, Epilogue& epilogue,
                                 Quantization& quantization) {
  const auto adopt = [&](const char* name, Operand& operand) {
    const Layout& layout = operand.view().layout();
    if (layout.rank != 1 || layout.extents[0] == 1 || layout.extents[0] == columns)
      return Adopt(operand);
    return absl::InvalidArgumentError(
        StringPrintf("%s: %s is %s, but a vector needs one value, or one for each of the %d "
                     "columns or output channels.",
                     call, name, layout.ToString(), columns));
  };
  KILN_RETURN_IF_ERROR(epilogue.status());
  KILN_RETURN_IF_ERROR(Adopt(quantization.a_zero_point));
  KILN_RETURN_IF_ERROR(adopt("w_zero_point", quantization.w_zero_point));
  for (EpilogueStep& step : epilogue.steps_) {
    for (Operand& operand : step.operands)
      KILN_RETURN_IF_ERROR(adopt("an operand of the epilogue", operand));
  }
  return absl::OkStatus();
}

void OperandStore::ForEachOperand(Epilogue& epilogue, Quantization& quantization,
                                  absl::FunctionRef<void(Operand&)> visit) {
  visit(quantization.a_zero_point);
  visit(quantization.w_zero_point);
  for (EpilogueStep& step : epilogue.steps_) {
    for (Operand& operand : step.operands) visit(operand);
  }
}

}  // namespace kiln
