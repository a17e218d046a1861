// The quantisation steps come down to the plain ones, with operands that are worked out here.

#include "kiln/ops/epilogue/epilogue.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/core/platform/fp_mode.h"
#include "kiln/core/tensor/element.h"
#include "kiln/ops/epilogue/epilogue_steps.h"
#include "kiln/ops/epilogue/operand_values.h"

namespace kiln {
namespace {

absl::Status CheckIntegers(const char* name, const Operand& operand, int low, int high) {
  KILN_ASSIGN_OR_RETURN(const ValueRange range, RangeOfValues(operand));
  if (range.integral && range.low >= low && range.high <= high) return absl::OkStatus();
  return absl::InvalidArgumentError(
      StringPrintf("%s %s, but must be an integer in %d..%d.", name, range.ToString(), low, high));
}

absl::Status CheckRequantization(const Requantization& r) {
  if (r.rounding < Rounding::kDouble || r.rounding > Rounding::kFloat)
    return absl::InvalidArgumentError("Requantize needs a rounding: kDouble, kSingle or kFloat.");
  KILN_RETURN_IF_ERROR(CheckScale("a_scale", r.a_scale));
  KILN_RETURN_IF_ERROR(CheckScale("w_scale", r.w_scale));
  KILN_RETURN_IF_ERROR(CheckScale("y_scale", r.y_scale));
  if (RangeOfValues(r.y_scale)->low == 0)
    return absl::InvalidArgumentError("y_scale is zero, but the result is divided by it.");
  return absl::OkStatus();
}

// The shape that checked operands broadcast to. It has rank 0 if they are all scalars.
absl::StatusOr<Layout> CommonShape(DType dtype, absl::Span<const Operand> operands) {
  std::vector<int64_t> extents;
  for (const Operand& operand : operands) {
    const absl::Span<const int64_t> shape = operand.view().layout().shape();
    if (shape.size() > extents.size())
      extents.insert(extents.begin(), shape.size() - extents.size(), 1);
    for (size_t i = 0; i < shape.size(); ++i) {
      if (shape[i] != 1) extents[extents.size() - shape.size() + i] = shape[i];
    }
  }
  return extents.empty() ? Layout{.dtype = dtype} : Layout::Contiguous(dtype, extents);
}

bool IsPlainNumber(const Operand& y) { return y.is_scalar() && !std::isnan(y.scalar()); }

}  // namespace

FixedPoint ToFixedPoint(double multiplier) {
  if (!std::isfinite(multiplier)) return {};
  FixedPoint fixed;
  const int64_t rounded = std::llround(std::ldexp(std::frexp(multiplier, &fixed.exponent), 31));
  const bool carried = rounded == int64_t{1} << 31;
  fixed.multiplier = static_cast<int32_t>(carried ? rounded / 2 : rounded);
  fixed.exponent += carried ? 1 : 0;
  return fixed.exponent < -31 ? FixedPoint{} : fixed;
}

template <typename... Operands>
Epilogue& Epilogue::Append(EpilogueOp op, const Operands&... operands) {
  steps_.push_back({op, EpilogueStep::Role::kPlain, sizeof...(operands), {operands...}});
  return *this;
}

Epilogue& Epilogue::Add(const Operand& y) { return Append(EpilogueOp::kAdd, y); }
Epilogue& Epilogue::Subtract(const Operand& y) { return Append(EpilogueOp::kSubtract, y); }
Epilogue& Epilogue::SubtractFrom(const Operand& y) { return Append(EpilogueOp::kSubtractFrom, y); }
Epilogue& Epilogue::Multiply(const Operand& y) { return Append(EpilogueOp::kMultiply, y); }
Epilogue& Epilogue::Min(const Operand& y) {
  return Append(IsPlainNumber(y) ? EpilogueOp::kAtMost : EpilogueOp::kMin, y);
}
Epilogue& Epilogue::Max(const Operand& y) {
  return Append(IsPlainNumber(y) ? EpilogueOp::kAtLeast : EpilogueOp::kMax, y);
}
Epilogue& Epilogue::AddProduct(const Operand& p, const Operand& q) {
  return Append(EpilogueOp::kAddProduct, p, q);
}
Epilogue& Epilogue::LeakyRelu(const Operand& slope) {
  return Append(EpilogueOp::kLeakyRelu, slope);
}
Epilogue& Epilogue::Relu() { return Append(EpilogueOp::kRelu); }
Epilogue& Epilogue::Sigmoid() { return Append(EpilogueOp::kSigmoid); }
Epilogue& Epilogue::Tanh() { return Append(EpilogueOp::kTanh); }
Epilogue& Epilogue::Silu() { return Append(EpilogueOp::kSilu); }
Epilogue& Epilogue::Gelu() { return Append(EpilogueOp::kGelu); }
Epilogue& Epilogue::GeluTanh() { return Append(EpilogueOp::kGeluTanh); }
Epilogue& Epilogue::HardSwish() { return Append(EpilogueOp::kHardSwish); }

bool Epilogue::Require(const absl::Status& status) {
  status_.Update(status);
  return status_.ok();
}

Operand Epilogue::Derive(DType dtype, absl::Span<const Operand> sources,
                         absl::FunctionRef<double(absl::Span<const double>)> formula) {
  const FpModeGuard guard(/*flush_denormals=*/false);
  const absl::StatusOr<Layout> layout = CommonShape(dtype, sources);
  if (!Require(layout.status())) return 0.0;
  std::vector<double> values;
  std::vector<TensorView> views;
  for (const Operand& source : sources) {
    values.push_back(source.scalar());
    const absl::StatusOr<TensorView> view =
        source.is_view() ? source.view().BroadcastTo(layout->shape()) : TensorView();
    if (!Require(view.status())) return 0.0;
    views.push_back(*view);
  }
  if (layout->rank == 0) return formula(values);

  auto storage = std::make_shared<std::vector<uint32_t>>(*layout->ElementCount());
  const MutableView result(storage->data(), *layout);
  for (int64_t i = 0; i < std::ssize(*storage); ++i) {
    for (size_t j = 0; j < views.size(); ++j) {
      int64_t offset = 0;
      for (int axis = 0; axis < views[j].rank(); ++axis)
        offset += i / result.stride(axis) % result.extent(axis) * views[j].stride(axis);
      if (views[j].rank() > 0) values[j] = ReadElement(views[j].data(), views[j].dtype(), offset);
    }
    WriteElement(result.data(), dtype, i, formula(values));
  }
  derived_.push_back(std::move(storage));
  return result;
}

Epilogue& Epilogue::Dequantize(const Operand& scale) {
  if (!scale.is_per_call()) Require(CheckScale("Dequantize's scale", scale));
  Append(EpilogueOp::kToFloat).Multiply(scale);
  steps_.back().role = EpilogueStep::Role::kScale;
  return *this;
}

Epilogue& Epilogue::IntegerScale(const Operand& offset, const Operand& multiplier,
                                 const Operand& shift) {
  Require(CheckIntegers("IntegerScale's shift", shift, 0, 31));
  return Add(offset).Multiply(multiplier).Append(EpilogueOp::kRoundingShift, shift);
}

Epilogue& Epilogue::FixedPointScale(const Operand& multiplier, const Operand& exponent,
                                    int32_t offset) {
  if (!Require(CheckIntegers("FixedPointScale's exponent", exponent, -31, 31))) return *this;
  if (RangeOfValues(exponent)->high > 0) {
    Append(EpilogueOp::kShiftLeft,
           Derive(DType::kI32, {exponent}, [](auto e) { return std::max(e[0], 0.0); }));
  }
  Append(EpilogueOp::kMultiplyFixedPoint, multiplier);
  Append(EpilogueOp::kRoundingShift,
         Derive(DType::kI32, {exponent}, [](auto e) { return std::max(-e[0], 0.0); }));
  return offset != 0 ? Add(offset) : *this;
}

Epilogue& Epilogue::Requantize(const Requantization& r) {
  if (!Require(CheckRequantization(r))) return *this;
  const std::array scales = {r.a_scale, r.w_scale, r.y_scale};
  if (r.rounding == Rounding::kFloat) {
    const Operand ratio = Derive(DType::kF32, scales, [](auto s) {
      return static_cast<float>(s[0]) * static_cast<float>(s[1]) / static_cast<float>(s[2]);
    });
    Require(CheckScale("a_scale * w_scale / y_scale", ratio));
    Append(EpilogueOp::kToFloat).Multiply(ratio).Append(EpilogueOp::kRound);
  } else {
    // Past 2^30 the ratio is refused, so the limit only keeps it finite.
    const auto fixed = [](auto s) { return ToFixedPoint(std::min(s[0] * s[1] / s[2], 0x1p40)); };
    const Operand multiplier =
        Derive(DType::kI32, scales, [&](auto s) { return fixed(s).multiplier; });
    const Operand exponent = Derive(DType::kI32, scales, [&](auto s) { return fixed(s).exponent; });
    if (!Require(
            CheckIntegers("The binary exponent of a_scale * w_scale / y_scale", exponent, -31, 30)))
      return *this;
    if (r.rounding == Rounding::kDouble) {
      FixedPointScale(multiplier, exponent);
    } else {
      // Where the left shift saturates, the result is past 2^27 and so is saturated when stored.
      if (RangeOfValues(exponent)->high > -2) {
        Append(EpilogueOp::kShiftLeft, Derive(DType::kI32, {exponent}, [](auto e) {
                 return std::clamp(e[0] + 2, 0.0, 31.0);
               }));
      }
      Append(EpilogueOp::kMultiplyShift, multiplier,
             Derive(DType::kI32, {exponent}, [](auto e) { return std::max(-e[0] - 2, 0.0); }));
    }
    // A saturated value must not wrap when the zero point is added.
    if (RangeOfValues(exponent)->high >= 0) Clamp(-(1 << 27), 1 << 27);
  }
  Add(r.y_zero_point);
  steps_.back().role = EpilogueStep::Role::kZeroPoint;
  return *this;
}

}  // namespace kiln
