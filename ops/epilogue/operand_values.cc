#include "kiln/ops/epilogue/operand_values.h"

#include <algorithm>
#include <cfloat>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/tensor/element.h"

namespace kiln {
namespace {

void Include(ValueRange& range, double value) {
  // std::min and std::max keep a NaN that is their first argument.
  range.low = std::isnan(value) ? value : std::min(range.low, value);
  range.high = std::isnan(value) ? value : std::max(range.high, value);
  range.integral &= value == std::trunc(value);
}

void IncludeFrom(ValueRange& range, const TensorView& view, int axis, int64_t offset) {
  if (axis == view.rank()) return Include(range, ReadElement(view.data(), view.dtype(), offset));
  const int64_t distinct =
      view.stride(axis) == 0 ? std::min<int64_t>(1, view.extent(axis)) : view.extent(axis);
  for (int64_t i = 0; i < distinct; ++i)
    IncludeFrom(range, view, axis + 1, offset + i * view.stride(axis));
}

}  // namespace

std::string ValueRange::ToString() const {
  if (std::isnan(low)) return "holds a NaN";
  return low < high ? StringPrintf("has values from %g to %g", low, high)
                    : StringPrintf("is %g", low);
}

absl::StatusOr<ValueRange> RangeOfValues(const Operand& operand) {
  ValueRange range;
  if (operand.is_scalar()) {
    Include(range, operand.scalar());
    return range;
  }
  const Layout& layout = operand.view().layout();
  KILN_RETURN_IF_ERROR(layout.Validate());
  if (!operand.is_view() || layout.rank == 0 ||
      (operand.view().data() == nullptr && !layout.HasZeroExtent())) {
    return absl::InvalidArgumentError(
        "A scale, a shift or a zero point has no values. Give a number, or a view that is not "
        "null.");
  }
  if (!layout.HasZeroExtent()) IncludeFrom(range, operand.view(), 0, 0);
  return range;
}

absl::Status CheckScale(const char* name, const Operand& scale) {
  KILN_ASSIGN_OR_RETURN(const ValueRange range, RangeOfValues(scale));
  if (range.low >= 0 && range.high <= FLT_MAX) return absl::OkStatus();
  return absl::InvalidArgumentError(
      StringPrintf("%s %s, but a scale must be finite and not negative.", name, range.ToString()));
}

}  // namespace kiln
