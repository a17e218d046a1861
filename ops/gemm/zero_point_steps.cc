// The exact int8 product. Dot instructions take one pairing of signs, and no zero points. So the
// packers store a' = a - shift_a and w' = w - shift_w in the types that the instructions want, and
// the microkernel sums a' * w'. With alpha = shift_a - zero_a and beta = shift_w - zero_w, the
// wanted sum is
//
//     sum(a' * w') + alpha * sum(w') + beta * sum(a' + alpha).
//
// The last two terms need only the sums of W's columns and of A's rows, which the packers produce
// (row_col_terms.h). They become the epilogue's first steps. Any term may wrap in i32: the
// arithmetic is modular, and K is refused unless the total is sure to fit.

#include "kiln/ops/gemm/zero_point_steps.h"

#include <algorithm>
#include <cmath>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/ops/epilogue/operand_values.h"

namespace kiln {
namespace {

// Up to this depth no sum can overflow, whatever the zero points.
constexpr int64_t kAlwaysSafeDepth = INT32_MAX / (255 * 255);

// Checks a zero point, and returns a bound on |value - zero point|.
absl::StatusOr<int64_t> LargestDifference(const char* name, const Operand& zero_point, DType type,
                                          int64_t depth, const GemmCall& product) {
  const bool is_view = zero_point.is_view();
  if (is_view && zero_point.view().dtype() == type && depth <= kAlwaysSafeDepth) return 255;
  KILN_ASSIGN_OR_RETURN(const ValueRange range, RangeOfValues(zero_point));
  if (is_view && IsFloat(zero_point.view().dtype())) {
    return product.Invalid(StringPrintf("%s is %s, but must have an integer type.", name,
                                        zero_point.view().layout().ToString()));
  }
  if (!range.integral || range.low < static_cast<double>(MinOf(type)) ||
      range.high > static_cast<double>(MaxOf(type))) {
    return product.Invalid(StringPrintf("%s %s, but must be an integer in %d..%d, the range of %s.",
                                        name, range.ToString(), MinOf(type), MaxOf(type),
                                        DTypeName(type)));
  }
  if (range.low > range.high) return 0;  // There are none.
  return std::max(MaxOf(type) - static_cast<int64_t>(range.low),
                  static_cast<int64_t>(range.high) - MinOf(type));
}

// x += (shift - zero_point) * sums
absl::Status AddCorrection(int shift, const Operand& zero_point, GemmCall::RowColTerm sums,
                           GemmCall& product) {
  const bool is_scalar = zero_point.is_scalar();
  const Operand constant = shift - (is_scalar ? zero_point.scalar() : 0);
  if (!IsZero(constant))
    KILN_RETURN_IF_ERROR(product.AddTermStep(EpilogueOp::kAddProduct, sums, &constant));
  return is_scalar ? absl::OkStatus()
                   : product.AddTermStep(EpilogueOp::kSubtractProduct, sums, &zero_point);
}

// Whether W's zero point, which is the product's last matrix, varies only as W's columns do.
bool FollowsColumns(const Layout& layout, WeightBatches batches, const GemmCall& product) {
  const auto varies = [&](int axis) {
    return layout.extents[axis] > 1 && layout.strides[axis] != 0;
  };
  if (batches == WeightBatches::kAllowed) return layout.rank < 2 || !varies(layout.rank - 2);
  int varying_axes = 0;
  for (int axis = 0; axis < layout.rank; ++axis) varying_axes += varies(axis) ? 1 : 0;
  return varying_axes == (product.VariesByColumn(product.epilogue.matrix_count - 1) ? 1 : 0);
}

}  // namespace

ProductKind KindOfProduct(DType a, DType w, const Quantization& quantization) {
  return FitsInByte(w) && (FitsInByte(a) ||
                           (IsFloat(a) && quantization.quantize_activations.value_or(false)))
             ? ProductKind::kInt8
             : ProductKind::kF32;
}

absl::Status AddQuantizationSteps(const Engine& engine, const Quantization& quantization,
                                  absl::Span<const TensorView> operands, GemmCall& product,
                                  WeightBatches batches) {
  const GemmOperand& a = product.lhs;
  const GemmOperand& w = product.rhs;
  const bool dynamic = quantization.quantize_activations.value_or(false);
  if (KindOfProduct(a.dtype, w.dtype, quantization) != ProductKind::kInt8 ||
      TraitsOf(product.kind).quantized) {
    if ((!dynamic || TraitsOf(product.kind).quantized) && IsZero(quantization.a_zero_point) &&
        IsZero(quantization.w_zero_point))
      return absl::OkStatus();
    return product.Invalid(StringPrintf(
        "%s times %s is a float product, which takes no quantization options. Zero points need "
        "integers of at most 8 bits on both operands, or a float A with quantize_activations and "
        "such "
        "weights.",
        DTypeName(a.dtype), DTypeName(w.dtype)));
  }
  if (dynamic &&
      (!IsFloat(a.dtype) || a.kind != InputKind::kStrided || !IsZero(quantization.a_zero_point))) {
    return product.Invalid(
        "quantize_activations needs A to be a plain view of floats, with no zero point.");
  }
  const DType a_type = dynamic ? DType::kI8 : a.dtype;
  KILN_ASSIGN_OR_RETURN(const Operand a_zero, product.Resolve(quantization.a_zero_point, operands));
  KILN_ASSIGN_OR_RETURN(const Operand w_zero, product.Resolve(quantization.w_zero_point, operands));
  KILN_ASSIGN_OR_RETURN(const int64_t a_bound,
                        LargestDifference("a_zero_point", a_zero, a_type, a.depth, product));
  KILN_ASSIGN_OR_RETURN(const int64_t w_bound,
                        LargestDifference("w_zero_point", w_zero, w.dtype, a.depth, product));
  const int64_t largest_product = std::max<int64_t>(1, (dynamic ? 127 : a_bound) * w_bound);
  if (a.depth > INT32_MAX / largest_product) {
    return product.Invalid(
        StringPrintf("K is %d, but one term can reach %d, so past K = %d the sum could overflow "
                     "i32. Split K, and add the parts.",
                     a.depth, largest_product, INT32_MAX / largest_product));
  }

  const int a_shift = engine.Family(ProductKind::kInt8).FormatOfA(a_type, 1).shift;
  KILN_RETURN_IF_ERROR(AddCorrection(a_shift, a_zero, GemmCall::RowColTerm::kRhsSums, product));
  product.lhs_offset = a_shift;
  if (a_zero.is_scalar())
    product.lhs_offset -= static_cast<int>(a_zero.scalar());
  else
    product.lhs_zero_points = product.epilogue.matrix_count - 1;
  if (product.lhs_zero_points != 0 && product.VariesByColumn(product.lhs_zero_points)) {
    return product.Invalid(StringPrintf(
        "a_zero_point is %s, which varies along the columns. One for each row is [M, 1].",
        a_zero.view().layout().ToString()));
  }
  KILN_RETURN_IF_ERROR(AddCorrection(FormatOfWeights(ProductKind::kInt8, w.dtype).shift, w_zero,
                                     GemmCall::RowColTerm::kLhsSums, product));
  if (w_zero.is_view() && !FollowsColumns(w_zero.view().layout(), batches, product)) {
    return product.Invalid(StringPrintf(
        "w_zero_point is %s, which varies along %s.", w_zero.view().layout().ToString(),
        batches == WeightBatches::kAllowed
            ? "the rows. One for each column is [N]"
            : "the images or their pixels. One for each output channel is [O]"));
  }
  if (!dynamic) return absl::OkStatus();
  KILN_RETURN_IF_ERROR(product.AddStep(EpilogueOp::kToFloat, {}));
  return product.AddTermStep(EpilogueOp::kMultiply, GemmCall::RowColTerm::kLhsScales, nullptr);
}

}  // namespace kiln
