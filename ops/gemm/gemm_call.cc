#include "kiln/ops/gemm/gemm_call.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/kernel/lane_program.h"
#include "kiln/core/tensor/overlap.h"
#include "kiln/ops/epilogue/operand_values.h"

namespace kiln {
namespace {

using Spacing = MatrixShape::Spacing;

Spacing SpacingOf(int64_t stride_bytes, DType type) {
  if (stride_bytes == 0) return Spacing::kSame;
  return stride_bytes == BytesOf(type) ? Spacing::kAdjacent : Spacing::kStrided;
}

}  // namespace

// NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): only what is used of the arrays is set.
GemmCall::GemmCall(const char* name, ProductKind product_kind, const MutableView& output,
                   int column_axis)
    : kind(product_kind),
      name_(name),
      output_(output),
      column_axis_(column_axis),
      on_float_(TraitsOf(kind).yields_floats),
      axis_count_(output.rank()) {
  for (int i = 0; i < axis_count_; ++i) {
    axes_[i].extent = output.extent(i);
    axes_[i].strides[kLhs] = axes_[i].strides[kRhs] = 0;
  }
  AddMatrix(output.data(), output.layout());
}

absl::Status GemmCall::Invalid(absl::string_view message) const {
  return absl::InvalidArgumentError(absl::StrCat(name_, ": ", message));
}

absl::Status GemmCall::CheckOutput() const {
  if (output_.data() == nullptr && !output_.layout().HasZeroExtent())
    return Invalid("the output is null.");
  if (IsSubByte(output_.dtype()) || FindSelfOverlap(output_.layout()) == Overlap::kNo)
    return absl::OkStatus();
  return Invalid(StringPrintf(
      "the strides of the output, %s, put several results in one place. Give each element its own.",
      output_.layout().ToString()));
}

absl::Status GemmCall::CheckApart(const char* name, const void* data, const Layout& layout) const {
  if (data == nullptr && !layout.HasZeroExtent()) return Invalid(absl::StrCat(name, " is null."));
  const Overlap overlap = FindOverlap(output_.data(), output_.layout(), data, layout);
  if (overlap == Overlap::kNo) return absl::OkStatus();
  return Invalid(StringPrintf(
      "the output, %s at %p, %s elements with %s, %s at %p. Write the result to separate memory.",
      output_.layout().ToString(), output_.data(),
      overlap == Overlap::kYes ? "shares" : "may share", name, layout.ToString(), data));
}

absl::Status GemmCall::CheckApart(const char* name, const GemmOperand& operand,
                                  const Layout& layout) const {
  if (operand.kind == InputKind::kVirtual || operand.depth == 0) return absl::OkStatus();
  if (operand.kind == InputKind::kStrided) return CheckApart(name, operand.data, layout);
  // Packed data is a run of bytes for each matrix of the batch.
  Layout bytes = layout;
  bytes.dtype = DType::kU8;
  bytes.extents[--bytes.rank - 1] = operand.packed->data_bytes();
  bytes.strides[bytes.rank - 1] = 1;
  return operand.batch != nullptr ? absl::OkStatus() : CheckApart(name, operand.data, bytes);
}

// The layout is known to broadcast against the output.
void GemmCall::AddMatrix(const std::byte* data, const Layout& layout) {
  const int index = epilogue.matrix_count++;
  const int missing = output_.rank() - layout.rank;
  for (int i = 0; i < output_.rank(); ++i) {
    const int own = layout.rank == 1 ? (i == column_axis_ ? 0 : -1) : i - missing;
    axes_[i].strides[kFirstMatrix + index] =
        own >= 0 && layout.extents[own] > 1 ? layout.strides[own] * BytesOf(layout.dtype) : 0;
  }
  matrices_[index].data = data;
  epilogue.matrices[index].dtype = layout.dtype;
}

absl::Status GemmCall::AddOperand(const Operand& operand, absl::Span<const TensorView> operands) {
  if (operand.is_scalar()) {
    const double value = operand.scalar();
    if (!on_float_ && !(value == std::trunc(value) && value >= INT32_MIN && value <= INT32_MAX)) {
      return Invalid(StringPrintf(
          "an epilogue step on i32 sums has the operand %g. Use an integer, or dequantise first.",
          value));
    }
    uint32_t& bits = scalars_[epilogue.matrix_count];
    bits = on_float_ ? std::bit_cast<uint32_t>(static_cast<float>(value))
                     : static_cast<int32_t>(value);
    AddMatrix(reinterpret_cast<const std::byte*>(&bits),
              {.dtype = on_float_ ? DType::kF32 : DType::kI32});
    return absl::OkStatus();
  }
  if (operand.is_per_call()) {
    KILN_ASSIGN_OR_RETURN(const Operand resolved, Resolve(operand, operands));
    return AddOperand(resolved, {});
  }
  const TensorView& view = operand.view();
  const Layout& layout = view.layout();
  KILN_RETURN_IF_ERROR(layout.Validate());
  bool fits = layout.rank >= 1 && layout.rank <= output_.rank();
  for (int i = 0; i < layout.rank && fits; ++i) {
    const int64_t wanted =
        output_.extent(layout.rank == 1 ? column_axis_ : i + output_.rank() - layout.rank);
    fits = layout.extents[i] == wanted || layout.extents[i] == 1;
  }
  if (!fits) {
    return Invalid(StringPrintf(
        "the epilogue's operand %s does not broadcast against the output, %s. A bias needs %d "
        "values.",
        layout.ToString(), output_.layout().ToString(), output_.extent(column_axis_)));
  }
  if (IsSubByte(layout.dtype) || (!on_float_ && IsFloat(layout.dtype))) {
    return Invalid(StringPrintf("an epilogue step on %s values cannot take the operand %s.%s",
                                on_float_ ? "f32" : "i32", layout.ToString(),
                                on_float_ ? "" : " Use i32, or dequantise first."));
  }
  if (view.data() != output_.data() || layout != output_.layout()) {
    KILN_RETURN_IF_ERROR(CheckApart("an operand of the epilogue", view.data(), layout));
  }
  AddMatrix(view.data(), layout);
  return absl::OkStatus();
}

absl::Status GemmCall::AddStep(EpilogueOp op, absl::Span<const Operand> step_operands,
                               absl::Span<const TensorView> operands) {
  if (op == EpilogueOp::kToFloat && on_float_) return absl::OkStatus();
  if (LaneProgramOf(op, on_float_).empty()) {
    return Invalid(StringPrintf("the epilogue's step \"%s\" cannot work on %s values.%s",
                                EpilogueOpName(op), on_float_ ? "f32" : "i32",
                                on_float_ ? "" : " Dequantise first."));
  }
  const int64_t count = std::ssize(step_operands);
  if (epilogue.step_count == kMaxEpilogueSteps || epilogue.matrix_count + count > kMaxMatrices) {
    return Invalid(
        StringPrintf("the epilogue is longer than the limit of %d steps and %d operands.",
                     kMaxEpilogueSteps, kMaxMatrices - 1));
  }
  for (const Operand& operand : step_operands) KILN_RETURN_IF_ERROR(AddOperand(operand, operands));
  epilogue.steps[epilogue.step_count++] = {op, static_cast<uint8_t>(count)};
  on_float_ = YieldsFloat(op, on_float_);
  return absl::OkStatus();
}

absl::Status GemmCall::AddTermStep(EpilogueOp op, RowColTerm term, const Operand* second) {
  row_col_terms[epilogue.matrix_count] = term;
  return second != nullptr ? AddStep(op, {0.0, *second}) : AddStep(op, {0.0});
}

absl::StatusOr<Operand> GemmCall::Resolve(const Operand& operand,
                                          absl::Span<const TensorView> operands) {
  if (!operand.is_per_call()) return operand;
  if (operand.index() >= 0 && operand.index() < std::ssize(operands)) {
    if (std::ranges::count(used_operands_, operand.index()) == 0)
      used_operands_.push_back(operand.index());
    return Operand(operands[operand.index()]);
  }
  if (operand.index() < 0) return Invalid("the index of a per-call operand is negative.");
  return Invalid(StringPrintf(
      "the options need %d per-call operand%s, but the call has %d. Only a plan's run takes any.",
      int64_t{operand.index()} + 1, operand.index() == 0 ? "" : "s", operands.size()));
}

absl::Status GemmCall::CheckRole(const EpilogueStep& step, absl::Span<const TensorView> operands) {
  const Operand& operand = step.operands[0];
  if (step.role == EpilogueStep::Role::kScale && operand.is_per_call()) {
    KILN_ASSIGN_OR_RETURN(const Operand scale, Resolve(operand, operands));
    return CheckScale("Dequantize's scale", scale);
  }
  if (step.role != EpilogueStep::Role::kZeroPoint) return absl::OkStatus();
  const DType type = output_.dtype();
  if (IsFloat(type) || BitsOf(type) > 16)
    return Invalid(StringPrintf("Requantize needs an integer output of 8 or 16 bits, not %s.",
                                DTypeName(type)));
  const auto zero_point = static_cast<int64_t>(operand.scalar());
  if (zero_point >= MinOf(type) && zero_point <= MaxOf(type)) return absl::OkStatus();
  return Invalid(StringPrintf("y_zero_point is %d, but must be in %d..%d, the range of %s.",
                              zero_point, MinOf(type), MaxOf(type), DTypeName(type)));
}

absl::Status GemmCall::AddSteps(const Epilogue& steps, absl::Span<const TensorView> operands) {
  if (!steps.status().ok()) return Invalid(steps.status().message());
  for (const EpilogueStep& step : StepsOf(steps)) {
    if (step.role != EpilogueStep::Role::kPlain) KILN_RETURN_IF_ERROR(CheckRole(step, operands));
    KILN_RETURN_IF_ERROR(AddStep(step.op, {step.operands.data(), step.operand_count}, operands));
  }
  return absl::OkStatus();
}

void GemmCall::SplitColumns(int64_t groups, int64_t lhs_stride, int64_t rhs_stride) {
  Axis& columns = axes_[column_axis_];
  Axis& group = axes_[axis_count_++];
  columns.extent /= groups;
  group.extent = groups;
  group.strides[kLhs] = lhs_stride;
  group.strides[kRhs] = rhs_stride;
  for (int i = kFirstMatrix; i < kFirstMatrix + epilogue.matrix_count; ++i)
    group.strides[i] = columns.strides[i] * columns.extent;
}

bool GemmCall::Continues(const Axis& inner, const Axis& outer) const {
  for (int i = 0; i < kFirstMatrix + epilogue.matrix_count; ++i) {
    if (outer.strides[i] != inner.strides[i] * inner.extent) return false;
  }
  return true;
}

bool GemmCall::ContinuesRows(const Axis& rows, const Axis& outer) const {
  if (lhs.kind == InputKind::kPacked || lhs.kind == InputKind::kQuantized ||
      outer.strides[kRhs] != 0)
    return false;
  if (rows.extent == 1) return lhs.kind == InputKind::kStrided || outer.strides[kLhs] == 1;
  return Continues(rows, outer);
}

bool GemmCall::ContinuesColumns(const Axis& columns, const Axis& outer) const {
  // A row's sum takes its zero point, so that must be the same in every column.
  const bool same_rows =
      outer.strides[kLhs] == 0 &&
      (lhs_zero_points == 0 || outer.strides[kFirstMatrix + lhs_zero_points] == 0);
  return rhs.kind == InputKind::kStrided && (same_rows || dots_) &&
         (columns.extent == 1 || Continues(columns, outer));
}

bool GemmCall::AreDotProducts(const Axis& rows, const Axis& columns, const Axis& outer) const {
  const auto is_vector = [](const GemmOperand& operand) {
    return operand.kind == InputKind::kStrided && operand.dtype == DType::kF32 &&
           (operand.depth_stride == 1 || operand.depth <= 1);
  };
  return kind == ProductKind::kF32 && rows.extent == 1 && columns.extent == 1 &&
         outer.strides[kLhs] != 0 && is_vector(lhs) && is_vector(rhs);
}

void GemmCall::MergeIntoRows(int row_axis) {
  Axis& rows = axes_[row_axis];
  const int used = kFirstMatrix + epilogue.matrix_count;
  for (int i = row_axis - 1; i >= 0; --i) {
    Axis& outer = axes_[i];
    if (i == column_axis_ || outer.extent == 1) continue;
    if (!ContinuesRows(rows, outer)) break;
    if (rows.extent == 1) std::copy_n(outer.strides.begin(), used, rows.strides.begin());
    rows.extent *= std::exchange(outer.extent, 1);
  }
}

// Of the axes that share an RHS but cannot be merged, the longest makes the best rows.
void GemmCall::TakeLongestAsRows(int row_axis) {
  Axis& rows = axes_[row_axis];
  const int used = kFirstMatrix + epilogue.matrix_count;
  for (int i = row_axis - 1; i >= 0 && lhs.kind == InputKind::kStrided; --i) {
    Axis& outer = axes_[i];
    if (i == column_axis_ || outer.strides[kRhs] != 0 || outer.extent <= rows.extent) continue;
    std::swap(outer.extent, rows.extent);
    std::swap_ranges(outer.strides.begin(), outer.strides.begin() + used, rows.strides.begin());
  }
}

// Such as a matrix times a batch of column vectors.
void GemmCall::MergeIntoColumns(int row_axis) {
  Axis& columns = axes_[column_axis_];
  columns.strides[kRhs] = rhs.line_stride;
  for (int i = row_axis - 1; i >= 0; --i) {
    Axis& outer = axes_[i];
    if (i == column_axis_ || outer.extent == 1) continue;
    dots_ |= AreDotProducts(axes_[row_axis], columns, outer);
    if (!ContinuesColumns(columns, outer)) break;
    if (columns.extent == 1)
      std::copy_n(outer.strides.begin(), kFirstMatrix + epilogue.matrix_count,
                  columns.strides.begin());
    columns.extent *= std::exchange(outer.extent, 1);
  }
  rhs.line_stride = columns.strides[kRhs];
}

absl::Status GemmCall::CheckAllUsed(absl::Span<const TensorView> operands) const {
  for (int64_t i = 0; i < std::ssize(operands); ++i) {
    const bool empty_place = operands[i].data() == nullptr && operands[i].rank() == 0;
    if (empty_place || std::ranges::count(used_operands_, i) != 0) continue;
    return Invalid(StringPrintf(
        "the call passes operands[%d], but no step or zero point of the plan uses it. Name it as "
        "PerCall{%d} or, in C, as per_call = %d.",
        i, i, i + 1));
  }
  return absl::OkStatus();
}

absl::Status GemmCall::Finish(absl::Span<const TensorView> operands) {
  if (used_operands_.size() != operands.size()) KILN_RETURN_IF_ERROR(CheckAllUsed(operands));
  const DType type = output_.dtype();
  if (IsFloat(type)) KILN_RETURN_IF_ERROR(AddStep(EpilogueOp::kToFloat, {}));
  if (IsFloat(type) != on_float_ || IsSubByte(type)) {
    return Invalid(StringPrintf(
        "the output is %s, but the result is %s.", DTypeName(type),
        on_float_ ? "a float. Use f32, f16 or bf16" : "an integer. Use a type of whole bytes"));
  }
  const int used = kFirstMatrix + epilogue.matrix_count;
  const int row_axis = output_.rank() - (column_axis_ == output_.rank() - 1 ? 2 : 1);
  MergeIntoRows(row_axis);
  if (may_reorder_batch) {
    TakeLongestAsRows(row_axis);
    MergeIntoColumns(row_axis);
  }
  const Axis& columns = axes_[column_axis_];
  const Axis& rows = axes_[row_axis];
  lhs.data = OrNowhere(lhs.data);
  rhs.data = OrNowhere(rhs.data);
  lhs.lines = rows.extent;
  lhs.line_stride = (dots_ ? columns : rows).strides[kLhs];
  rhs.lines = columns.extent;
  for (int i = 0; i < epilogue.matrix_count; ++i) {
    MatrixShape& shape = epilogue.matrices[i];
    matrices_[i].data = OrNowhere(matrices_[i].data);
    matrices_[i].row_bytes = rows.strides[kFirstMatrix + i];
    matrices_[i].col_bytes = columns.strides[kFirstMatrix + i];
    if (row_col_terms[i] != RowColTerm::kNone) {
      (row_col_terms[i] == RowColTerm::kRhsSums ? matrices_[i].col_bytes : matrices_[i].row_bytes) =
          4;
    }
    shape.rows = SpacingOf(matrices_[i].row_bytes, shape.dtype);
    shape.columns = SpacingOf(matrices_[i].col_bytes, shape.dtype);
  }

  int kept = 0;
  for (int i = 0; i < axis_count_; ++i) {
    if (i == row_axis || i == column_axis_ || axes_[i].extent == 1) continue;
    batch_count_ *= axes_[i].extent;
    axes_[kept].extent = axes_[i].extent;
    for (int j = 0; j < used; ++j) axes_[kept].strides[j] = axes_[i].strides[j];
    ++kept;
  }
  axis_count_ = kept;
  return absl::OkStatus();
}

Problem GemmCall::problem() const {
  const auto uses = [&](RowColTerm term) {
    return TraitsOf(kind).row_col_terms && std::ranges::count(row_col_terms, term) > 0;
  };
  return {.kind = kind,
          .lhs = OperandShape::Of(lhs),
          .rhs = OperandShape::Of(rhs),
          .depth = lhs.depth,
          .batch = batch_count_,
          .batch_shares_rhs = axis_count_ > 0 &&
                              std::all_of(axes_.begin(), axes_.begin() + axis_count_,
                                          [](const Axis& axis) { return axis.strides[kRhs] == 0; }),
          .dots = dots_,
          .needs_lhs_sums = uses(RowColTerm::kLhsSums),
          .needs_rhs_sums = uses(RowColTerm::kRhsSums),
          .epilogue = epilogue};
}

void GemmCall::Transpose() {
  std::swap(lhs, rhs);
  for (int i = 0; i < axis_count_; ++i) std::swap(axes_[i].strides[kLhs], axes_[i].strides[kRhs]);
  for (int i = 0; i < epilogue.matrix_count; ++i)
    std::swap(matrices_[i].row_bytes, matrices_[i].col_bytes);
}

void GemmCall::Locate(int64_t index, GemmOperand& lhs_operand, GemmOperand& rhs_operand,
                      std::array<MatrixRef, kMaxMatrices>& refs) const {
  lhs_operand.origin = lhs.origin;
  rhs_operand.origin = rhs.origin;
  for (int i = 0; i < epilogue.matrix_count; ++i) refs[i] = matrices_[i];
  for (int i = axis_count_ - 1; i >= 0; --i) {
    const Axis& batch = axes_[i];
    const int64_t position = index % batch.extent;
    index /= batch.extent;
    lhs_operand.origin += position * batch.strides[kLhs];
    rhs_operand.origin += position * batch.strides[kRhs];
    for (int j = 0; j < epilogue.matrix_count; ++j)
      refs[j].data += position * batch.strides[kFirstMatrix + j];
  }
}

}  // namespace kiln
