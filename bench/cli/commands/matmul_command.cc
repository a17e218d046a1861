#include <kiln/kiln.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "kiln/bench/cli/commands/commands.h"
#include "kiln/bench/cli/files/array.h"
#include "kiln/bench/cli/files/npy.h"
#include "kiln/bench/cli/files/safetensors.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/core/base/status_macros.h"

namespace kiln::cli {
namespace {

constexpr const char* kPackedPrefix = ".kiln:";

bool NamesPackedWeights(const std::string& operand) {
  return absl::EndsWith(operand, ".kiln") || (absl::StrContains(operand, kPackedPrefix) &&
                                              !absl::StrContains(operand, ".safetensors:"));
}

absl::StatusOr<PackedWeights> MapPackedWeights(const MatMulArguments& arguments) {
  const std::string& operand = arguments.w;
  const size_t at = operand.find(kPackedPrefix);
  if (at == std::string::npos) {
    return absl::InvalidArgumentError(
        operand + ": name the weights, as in FILE.kiln:NAME. kiln inspect lists them");
  }
  if (arguments.transpose_w) {
    return absl::InvalidArgumentError(
        "--transpose-w does not apply to packed weights, which are always KxN");
  }
  const size_t colon = operand.find(':', at);
  const std::string name = operand.substr(colon + 1);
  KILN_ASSIGN_OR_RETURN(const WeightFile file,
                        WeightFile::Open(operand.substr(0, colon), {.verify = arguments.verify}));
  return file.Get(name);
}

absl::StatusOr<Array> ReadEitherFormat(const std::string& operand) {
  constexpr absl::string_view kSuffix = ".safetensors";
  if (const size_t at = operand.find(absl::StrCat(kSuffix, ":")); at != std::string::npos) {
    const size_t colon = at + kSuffix.size();
    return ReadSafetensor(operand.substr(0, colon), operand.substr(colon + 1));
  }
  if (NamesPackedWeights(operand)) {
    return absl::InvalidArgumentError(
        "only W may be packed weights. Other operands are FILE.npy or FILE.safetensors:TENSOR");
  }
  return absl::EndsWith(operand, kSuffix) ? ReadSafetensor(operand, "") : ReadNpy(operand);
}

absl::StatusOr<Array> ReadOperand(const std::string& operand) {
  absl::StatusOr<Array> array = ReadEitherFormat(operand);
  if (!array.ok()) return About(operand, array.status());
  if (!array->notice.empty()) Note(absl::StrCat(operand, ": ", array->notice));
  return array;
}

std::optional<Shape> Broadcast(Shape x, Shape y) {
  if (x.size() < y.size()) std::swap(x, y);
  for (auto to = x.rbegin(), from = y.rbegin(); from != y.rend(); ++to, ++from) {
    if (*to == 1) *to = *from;
    if (*from != 1 && *from != *to) return std::nullopt;
  }
  return x;
}

Shape BatchOf(const Array& array) {
  return {array.shape.begin(), array.shape.end() - std::min<int64_t>(std::ssize(array.shape), 2)};
}

// The shape of NumPy's a @ w, in which a vector brings no M or N axis.
absl::StatusOr<Shape> ProductShape(const Array& a, const Array& w, bool transposed) {
  const auto refuse = [&](absl::string_view cause) {
    return absl::InvalidArgumentError(absl::StrCat("A is ", ShapeText(a.shape), " and W",
                                                   transposed ? ", transposed," : "", " is ",
                                                   ShapeText(w.shape), ": ", cause));
  };
  if (a.shape.empty() || w.shape.empty()) return refuse("each needs at least one axis");
  const int64_t depth = w.shape[BatchOf(w).size()];
  if (a.shape.back() != depth) {
    const char* hint =
        transposed ? ". Try without --transpose-w" : ". If W is stored NxK, add --transpose-w";
    return refuse(absl::StrCat("A has ", a.shape.back(), " columns but W has ", depth, " rows",
                               a.shape.back() == w.shape.back() && w.data != nullptr ? hint : ""));
  }
  std::optional<Shape> shape = Broadcast(BatchOf(a), BatchOf(w));
  if (!shape) return refuse("their batch axes don't broadcast");
  if (a.shape.size() > 1) shape->push_back(a.shape.rbegin()[1]);
  if (w.shape.size() > 1) shape->push_back(w.shape.back());
  return *shape;
}

// Those of A's rows or W's columns. Any that come from a file are kept in `points`.
absl::StatusOr<Operand> ReadZeroPoints(const std::optional<std::string>& text, const Array& operand,
                                       bool is_a, Array& points) {
  if (double number = 0; !text || absl::SimpleAtod(*text, &number)) return number;
  KILN_ASSIGN_OR_RETURN(points, ReadOperand(*text));
  const std::string given = ShapeText(points.shape);
  if (points.shape.empty()) points.InsertAxis(0);
  if (is_a && points.shape.size() == 1) points.InsertAxis(0);
  Shape lines = operand.shape;
  lines.rbegin()[is_a ? 0 : 1] = 1;
  if (Broadcast(points.shape, lines) == lines) return points.view();
  return absl::InvalidArgumentError(absl::StrCat(
      *text, ": zero points of shape ", given, " don't fit: give one, or one for each of the ",
      lines.rbegin()[is_a ? 1 : 0], is_a ? " rows of A" : " columns of W"));
}

}  // namespace

absl::Status RunMatMul(const Context& context, const MatMulArguments& arguments) {
  // Such a name would mislead.
  if (absl::EndsWith(arguments.output, ".safetensors") ||
      absl::EndsWith(arguments.output, ".kiln")) {
    return absl::InvalidArgumentError(arguments.output + ": matmul writes only .npy files");
  }
  bench::OutputFile output;
  KILN_RETURN_IF_ERROR(output.Open(arguments.output, kNpyKind));
  KILN_ASSIGN_OR_RETURN(Array a, ReadOperand(arguments.a));
  Array w;  // Of packed weights, only the type and the shape.
  std::optional<PackedWeights> packed;
  if (NamesPackedWeights(arguments.w)) {
    KILN_ASSIGN_OR_RETURN(packed, MapPackedWeights(arguments));
    w = {.dtype = Input(*packed).layout().dtype, .shape = {packed->k(), packed->n()}};
  } else {
    KILN_ASSIGN_OR_RETURN(w, ReadOperand(arguments.w));
  }
  if (arguments.transpose_w && w.shape.size() > 1) {
    std::swap(w.shape.rbegin()[0], w.shape.rbegin()[1]);
    std::swap(w.strides.rbegin()[0], w.strides.rbegin()[1]);
  }
  KILN_ASSIGN_OR_RETURN(const Shape shape, ProductShape(a, w, arguments.transpose_w));
  Array bias;
  if (arguments.bias) {
    KILN_ASSIGN_OR_RETURN(bias, ReadOperand(*arguments.bias));
    if (Broadcast(bias.shape, shape) != shape) {
      return absl::InvalidArgumentError(
          absl::StrCat(*arguments.bias, ": a bias of shape ", ShapeText(bias.shape),
                       " doesn't broadcast to the result's ", ShapeText(shape)));
    }
  }
  const bool integer = FitsInByte(a.dtype) && FitsInByte(w.dtype);
  const bool stays_integer =
      integer && !arguments.alpha && !(arguments.bias && IsFloat(bias.dtype));
  if (!integer && (arguments.a_zero_point || arguments.w_zero_point)) {
    return absl::InvalidArgumentError(absl::StrCat("zero points need two 8-bit operands, but A is ",
                                                   DTypeName(a.dtype), " and W is ",
                                                   DTypeName(w.dtype)));
  }
  const absl::StatusOr<Array> c = Array::Allocate(stays_integer ? DType::kI32 : DType::kF32, shape);
  if (!c.ok()) return About("the result", c.status());

  // The library takes matrices, so a vector A becomes a row and a vector W a column. The result,
  // and what broadcasts against it, gain the same axes.
  const bool a_is_vector = a.shape.size() == 1;
  const bool w_is_vector = w.shape.size() == 1;
  if (a_is_vector) a.InsertAxis(1);
  if (w_is_vector) w.InsertAxis(0);
  const auto as_matrices = [&](Array array) {
    if (w_is_vector || array.shape.empty()) array.InsertAxis(0);
    if (a_is_vector) array.InsertAxis(1);
    return array.view();
  };

  MatMulOptions options;
  if (!integer) options.alpha = arguments.alpha.value_or(1);
  if (integer && !stays_integer)
    options.epilogue.Dequantize(1).Multiply(arguments.alpha.value_or(1));
  if (arguments.bias) options.epilogue.Bias(as_matrices(bias));
  Array a_zero_points;
  Array w_zero_points;
  KILN_ASSIGN_OR_RETURN(options.quantization.a_zero_point,
                        ReadZeroPoints(arguments.a_zero_point, a, /*is_a=*/true, a_zero_points));
  KILN_ASSIGN_OR_RETURN(options.quantization.w_zero_point,
                        ReadZeroPoints(arguments.w_zero_point, w, /*is_a=*/false, w_zero_points));
  KILN_RETURN_IF_ERROR(MatMul(context, a.view(), packed ? Input(*packed) : Input(w.view()),
                              as_matrices(*c), options));
  return WriteNpy(*c, output);
}

}  // namespace kiln::cli
