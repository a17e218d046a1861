#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "kiln/bench/cli/commands/commands.h"
#include "kiln/bench/cli/messages.h"
#include "kiln/bench/cli/workload/workload.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/storage/tensor/tensor.h"

namespace kiln::cli {
namespace {

absl::StatusOr<Description> DescribeLayer(const Context& context, const Workload& workload,
                                          bool transpose_w) {
  const bench::ProductType& type = workload.type;
  if (std::holds_alternative<bench::MatMulShape>(workload.shape)) {
    KILN_ASSIGN_OR_RETURN(const NullOperands operands, NullOperandsOf(workload, transpose_w));
    return DescribeMatMul(context, operands.a, operands.w, operands.c, workload.ProductOptions());
  }
  const auto* conv = std::get_if<bench::ConvShape>(&workload.shape);
  if (transpose_w) {
    return absl::InvalidArgumentError(absl::StrCat("--transpose-w does not apply to ",
                                                   conv != nullptr ? "convolutions" : "attention"));
  }
  KILN_RETURN_IF_ERROR(workload.Validate());
  if (conv == nullptr) {
    const auto& shape = std::get<bench::AttentionShape>(workload.shape);
    const MutableView rows(nullptr, shape.QueryLayout());
    const TensorView cache(nullptr, shape.CacheLayout(type));
    return DescribeAttention(context, {rows, cache, cache}, rows,
                             bench::AttentionShape::OptionsFor(type));
  }
  const TensorView image(nullptr, Layout::Strided(type.a, conv->ImageExtents(), {}));
  const MutableView output(nullptr, Layout::Strided(type.c(), conv->OutputExtents(), {}));
  KILN_ASSIGN_OR_RETURN(const Tensor filter, Tensor::Zeros(type.w, conv->FilterExtents()));
  if (conv->transposed()) {
    const ConvTransposeOptions options = conv->transpose_options();
    if (workload.one_shot)
      return DescribeConvTranspose(context, image, *filter.View(), output, options);
    KILN_ASSIGN_OR_RETURN(const auto plan, PlanConvTranspose(context, *filter.View(), options));
    return plan.Describe(image, output);
  }
  if (workload.one_shot)
    return DescribeConv(context, image, *filter.View(), output, conv->options());
  KILN_ASSIGN_OR_RETURN(const ConvPlan plan, PlanConv(context, *filter.View(), conv->options()));
  return plan.Describe(image, output);
}

}  // namespace

absl::Status RunDump(const Context& context, const DumpArguments& arguments) {
  Workload workload = {.one_shot = arguments.one_shot || arguments.transpose_w};
  KILN_ASSIGN_OR_RETURN(workload.shape, ParseAnyShape(arguments.shape));
  KILN_ASSIGN_OR_RETURN(workload.type, bench::ParseProductType(arguments.type));
  if (arguments.fast_math && !workload.AllowFastMath()) Note(kFastMathNote);
  KILN_ASSIGN_OR_RETURN(const Description description,
                        DescribeLayer(context, workload, arguments.transpose_w));
  absl::PrintF("%s\n\n%s", absl::StripTrailingAsciiWhitespace(description.summary),
               description.listing);
  return absl::OkStatus();
}

}  // namespace kiln::cli
