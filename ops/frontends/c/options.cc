#include "kiln/ops/frontends/c/options.h"

#include <algorithm>
#include <cmath>

#include "kiln/core/base/string_printf.h"
#include "kiln/ops/frontends/c/boundary.h"

namespace kiln::c {
namespace {

bool HasView(const kiln_operand& operand) {
  return operand.view.rank != 0 || operand.view.data != nullptr;
}

int FieldsSet(const kiln_operand& operand) {
  return HasView(operand) + (operand.per_call != 0) + (operand.scalar != 0);
}

// Null if it has none.
const char* FaultOf(const kiln_operand& operand) {
  if (FieldsSet(operand) > 1) return "sets more than one of view, per_call and scalar";
  if (HasView(operand) && operand.view.rank == 0)
    return "has a view of rank 0. Make it with kiln_vector or kiln_matrix";
  return operand.per_call < 0 ? "has a negative per_call, which counts from 1" : nullptr;
}

Operand ToOperand(const kiln_operand& operand) {
  if (HasView(operand)) return ToView(operand.view);
  if (operand.per_call > 0) return PerCall{operand.per_call - 1};
  return operand.scalar;
}

absl::Status CheckOperandsOf(const kiln_step& step, size_t index) {
  const int count = OperandCountOf(step.op);
  for (int i = 0; i < std::ssize(step.operands); ++i) {
    if (FieldsSet(step.operands[i]) == 0) continue;
    const char* fault =
        i < count ? FaultOf(step.operands[i]) : "is set, but the op does not take it";
    if (fault != nullptr)
      return absl::InvalidArgumentError(
          StringPrintf("epilogue[%d].operands[%d] %s.", index, i, fault));
  }
  return absl::OkStatus();
}

absl::StatusOr<int32_t> ToOffset(const Operand& operand) {
  const double value = operand.scalar();
  if (operand.is_scalar() && value == std::trunc(value) && std::abs(value) <= INT32_MAX)
    return static_cast<int32_t>(value);
  return absl::InvalidArgumentError(
      "a step's zero point or offset must be a scalar and an integer.");
}

absl::StatusOr<Epilogue*> Append(const kiln_step& step, Epilogue& epilogue) {
  const auto operand = [&](int i) { return ToOperand(step.operands[i]); };
  const auto requantize = [&](Rounding rounding) -> absl::StatusOr<Epilogue*> {
    KILN_ASSIGN_OR_RETURN(const int32_t zero_point, ToOffset(operand(3)));
    return &epilogue.Requantize({rounding, operand(0), operand(1), operand(2), zero_point});
  };
  switch (step.op) {
    case KILN_ADD:
      return &epilogue.Add(operand(0));
    case KILN_SUBTRACT:
      return &epilogue.Subtract(operand(0));
    case KILN_SUBTRACT_FROM:
      return &epilogue.SubtractFrom(operand(0));
    case KILN_MULTIPLY:
      return &epilogue.Multiply(operand(0));
    case KILN_ADD_PRODUCT:
      return &epilogue.AddProduct(operand(0), operand(1));
    case KILN_MIN:
      return &epilogue.Min(operand(0));
    case KILN_MAX:
      return &epilogue.Max(operand(0));
    case KILN_RELU:
      return &epilogue.Relu();
    case KILN_LEAKY_RELU:
      return &epilogue.LeakyRelu(operand(0));
    case KILN_SIGMOID:
      return &epilogue.Sigmoid();
    case KILN_TANH:
      return &epilogue.Tanh();
    case KILN_SILU:
      return &epilogue.Silu();
    case KILN_GELU:
      return &epilogue.Gelu();
    case KILN_GELU_TANH:
      return &epilogue.GeluTanh();
    case KILN_HARD_SWISH:
      return &epilogue.HardSwish();
    case KILN_DEQUANTIZE:
      return &epilogue.Dequantize(operand(0));
    case KILN_REQUANTIZE_DOUBLE:
      return requantize(Rounding::kDouble);
    case KILN_REQUANTIZE_SINGLE:
      return requantize(Rounding::kSingle);
    case KILN_REQUANTIZE_FLOAT:
      return requantize(Rounding::kFloat);
    case KILN_INTEGER_SCALE:
      return &epilogue.IntegerScale(operand(0), operand(1), operand(2));
    case KILN_FIXED_POINT_SCALE: {
      KILN_ASSIGN_OR_RETURN(const int32_t offset, ToOffset(operand(2)));
      return &epilogue.FixedPointScale(operand(0), operand(1), offset);
    }
    default:
      return absl::InvalidArgumentError(
          StringPrintf("the epilogue has the unknown op %d.", step.op));
  }
}

// The fields that products and convolutions have in common.
template <typename Given, typename Options>
absl::Status ReadSteps(const Given& given, Options& options) {
  if ((given.epilogue == nullptr) != (given.epilogue_count == 0)) {
    return absl::InvalidArgumentError(
        StringPrintf("epilogue is %sNULL, but epilogue_count is %d. Set both, or neither.",
                     given.epilogue != nullptr ? "not " : "", given.epilogue_count));
  }
  for (size_t i = 0; i < given.epilogue_count; ++i) {
    KILN_RETURN_IF_ERROR(Append(given.epilogue[i], options.epilogue).status());
    KILN_RETURN_IF_ERROR(CheckOperandsOf(given.epilogue[i], i));
  }
  if (const char* fault = FaultOf(given.a_zero_point))
    return absl::InvalidArgumentError(StringPrintf("a_zero_point %s.", fault));
  if (const char* fault = FaultOf(given.w_zero_point))
    return absl::InvalidArgumentError(StringPrintf("w_zero_point %s.", fault));
  options.quantization.a_zero_point = ToOperand(given.a_zero_point);
  options.quantization.w_zero_point = ToOperand(given.w_zero_point);
  return absl::OkStatus();
}

// Built in place, since a small call would notice the move. Debian's Abseil does not take
// std::in_place, and the current one deprecates its own.
absl::StatusOr<MatMulOptions> DefaultMatMulOptions() {
  absl::StatusOr<MatMulOptions> options;
  options.emplace();
  return options;
}

int64_t OneIfZero(int64_t value) { return value == 0 ? 1 : value; }

template <typename Options>
absl::Status ReadConvFields(const kiln_conv_options& given, Options& options) {
  options.order = given.channels_first != 0 ? ChannelOrder::kFirst : ChannelOrder::kLast;
  options.pad_before = std::to_array(given.pad_before);
  options.pad_after = std::to_array(given.pad_after);
  options.groups = OneIfZero(given.groups);
  std::ranges::transform(given.strides, options.strides.begin(), OneIfZero);
  std::ranges::transform(given.dilations, options.dilations.begin(), OneIfZero);
  return ReadSteps(given, options);
}

}  // namespace

int OperandCountOf(int32_t op) {
  switch (op) {
    case KILN_RELU:
    case KILN_SIGMOID:
    case KILN_TANH:
    case KILN_SILU:
    case KILN_GELU:
    case KILN_GELU_TANH:
    case KILN_HARD_SWISH:
      return 0;
    case KILN_ADD_PRODUCT:
      return 2;
    case KILN_INTEGER_SCALE:
    case KILN_FIXED_POINT_SCALE:
      return 3;
    case KILN_REQUANTIZE_DOUBLE:
    case KILN_REQUANTIZE_SINGLE:
    case KILN_REQUANTIZE_FLOAT:
      return 4;
    default:
      return 1;
  }
}

absl::StatusOr<MatMulOptions> ToOptions(const kiln_matmul_options* tagged) {
  if (tagged == nullptr) return DefaultMatMulOptions();
  KILN_ASSIGN_OR_RETURN(const kiln_matmul_options given, ReadOptions(tagged));
  MatMulOptions options = {.alpha = given.alpha != nullptr ? *given.alpha : 1, .beta = given.beta};
  options.fast_math = given.fast_math != 0;
  if (given.quantize_activations != 0)
    options.quantization.quantize_activations = given.quantize_activations > 0;
  KILN_RETURN_IF_ERROR(ReadSteps(given, options));
  return options;
}

absl::StatusOr<ConvOptions> ToOptions(const kiln_conv_options* tagged) {
  KILN_ASSIGN_OR_RETURN(const kiln_conv_options given, ReadOptions(tagged));
  if (std::ranges::any_of(given.output_padding, [](int64_t extra) { return extra != 0; }))
    return absl::InvalidArgumentError("output_padding is only for a transposed convolution.");
  ConvOptions options = {.fast_math = given.fast_math != 0};
  KILN_RETURN_IF_ERROR(ReadConvFields(given, options));
  return options;
}

absl::StatusOr<ConvTransposeOptions> ToTransposeOptions(const kiln_conv_options* tagged) {
  KILN_ASSIGN_OR_RETURN(const kiln_conv_options given, ReadOptions(tagged));
  ConvTransposeOptions options = {.output_padding = std::to_array(given.output_padding)};
  KILN_RETURN_IF_ERROR(ReadConvFields(given, options));
  return options;
}

}  // namespace kiln::c
