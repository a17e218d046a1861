#ifndef KILN_OPS_GEMM_GEMM_CALL_H_
#define KILN_OPS_GEMM_GEMM_CALL_H_

#include <algorithm>
#include <array>
#include <cstdint>

#include "absl/container/inlined_vector.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/kernel/tile_abi.h"
#include "kiln/ops/epilogue/epilogue_steps.h"
#include "kiln/ops/planner/problem.h"
#include "kiln/storage/input/gemm_operand.h"
#include "kiln/storage/tensor/view.h"

namespace kiln {

// A batch of matrix products with their epilogue: what matmul and convolution both come down to.
//
// An operation names the output and its column axis, adds the epilogue's steps, says how the two
// operands move along the output's other axes, and calls Finish. Finish merges into the rows each
// axis along which every operand continues at the same stride. The other axes are the batch.
class GemmCall {
 public:
  // The position of an operand in Axis::strides. The matrices follow, the output first.
  static constexpr int kLhs = 0;
  static constexpr int kRhs = 1;
  static constexpr int kFirstMatrix = 2;

  struct Axis {
    int64_t extent;
    // In units of GemmOperand::origin for the operands, and in bytes for the matrices.
    std::array<int64_t, kFirstMatrix + kMaxMatrices> strides;
  };

  // A value for each line of an operand, which the loop nest supplies as it packs that operand.
  enum class RowColTerm : uint8_t { kNone, kLhsSums, kRhsSums, kLhsScales };

  // `name` starts every message. The output, which must be valid, has to outlive this object.
  GemmCall(const char* name, ProductKind kind, const MutableView& output, int column_axis);
  GemmCall(const GemmCall&) = delete;
  GemmCall& operator=(const GemmCall&) = delete;

  // These fail if the output shares memory with itself, or with an input, or if either is null.
  absl::Status CheckOutput() const;
  absl::Status CheckApart(const char* name, const void* data, const Layout& layout) const;
  // `layout` is that of the input that `operand` is the first matrix of.
  absl::Status CheckApart(const char* name, const GemmOperand& operand, const Layout& layout) const;

  // `operands` are what PerCall slots stand for.
  absl::Status AddStep(EpilogueOp op, absl::Span<const Operand> step_operands,
                       absl::Span<const TensorView> operands = {});
  absl::Status AddSteps(const Epilogue& epilogue, absl::Span<const TensorView> operands);
  // A step whose first operand is a RowColTerm. It may have no second.
  absl::Status AddTermStep(EpilogueOp op, RowColTerm term, const Operand* second);
  // Replaces a PerCall slot by its view.
  absl::StatusOr<Operand> Resolve(const Operand& operand, absl::Span<const TensorView> operands);
  // Whether the matrix is a number that this object holds.
  bool IsScalar(int matrix) const {
    return matrices_[matrix].data == reinterpret_cast<const std::byte*>(&scalars_[matrix]);
  }
  bool VariesByColumn(int matrix) const {
    return axes_[column_axis_].strides[kFirstMatrix + matrix] != 0;
  }
  const char* name() const { return name_; }
  absl::Status Invalid(absl::string_view message) const;

  // One of the output's axes other than the column axis.
  Axis& axis(int output_axis) { return axes_[output_axis]; }
  // Cuts the columns into groups, each a product of its own, this far apart in the two operands.
  void SplitColumns(int64_t groups, int64_t lhs_stride, int64_t rhs_stride);
  // Sets lhs.lines, lhs.line_stride and the batch. Fails if the output's type does not suit, or
  // if nothing has used one of the call's `operands`.
  absl::Status Finish(absl::Span<const TensorView> operands);

  // Makes it the product of the transposes, in the other order, which has the same elements.
  void Transpose();

  // These two are for a finished call.
  bool empty() const { return lhs.lines == 0 || rhs.lines == 0 || batch_count_ == 0; }
  Problem problem() const;
  // Where one product of the batch lies.
  void Locate(int64_t index, GemmOperand& lhs_operand, GemmOperand& rhs_operand,
              std::array<MatrixRef, kMaxMatrices>& refs) const;

  const ProductKind kind;
  GemmOperand lhs;
  GemmOperand rhs;
  EpilogueKey epilogue;
  // Lets Finish also merge axes into the columns, and take another as the rows, so that the outputs
  // are no longer numbered in order.
  bool may_reorder_batch = false;
  // Which of the matrices are RowColTerms.
  std::array<RowColTerm, kMaxMatrices> row_col_terms{};
  // Each row's sum is of value + lhs_offset - the row's zero point. Zero points that vary by row
  // are the epilogue's matrix number lhs_zero_points, which is zero if there are none.
  int lhs_offset = 0;
  int lhs_zero_points = 0;

 private:
  absl::Status AddOperand(const Operand& operand, absl::Span<const TensorView> operands);
  void AddMatrix(const std::byte* data, const Layout& layout);
  absl::Status CheckRole(const EpilogueStep& step, absl::Span<const TensorView> operands);
  absl::Status CheckAllUsed(absl::Span<const TensorView> operands) const;
  bool Continues(const Axis& inner, const Axis& outer) const;
  bool ContinuesRows(const Axis& rows, const Axis& outer) const;
  bool ContinuesColumns(const Axis& columns, const Axis& outer) const;
  bool AreDotProducts(const Axis& rows, const Axis& columns, const Axis& outer) const;
  void MergeIntoRows(int row_axis);
  void TakeLongestAsRows(int row_axis);
  void MergeIntoColumns(int row_axis);

  const char* name_;
  const MutableView& output_;
  int column_axis_;
  bool on_float_;
  // Until Finish, the output's axes; after it, the batch axes. A last one is spare for the groups.
  std::array<Axis, kMaxRank + 1> axes_;
  int axis_count_;
  int64_t batch_count_ = 1;
  bool dots_ = false;
  absl::InlinedVector<int, kMaxMatrices> used_operands_;  // The indices that Resolve has seen.
  std::array<MatrixRef, kMaxMatrices> matrices_;
  std::array<uint32_t, kMaxMatrices> scalars_;
};

}  // namespace kiln

#endif  // KILN_OPS_GEMM_GEMM_CALL_H_
