// Checks the calls of a transposed convolution, and hands them to one of three methods with the
// same bits. Small groups of floats and dense filters of floats each have a loop that runs all the
// phases together. The rest runs a Conv for each phase. On a Zen 5, the first loop is about twice
// as fast as that with channels first, and the second 1.1 to 1.5 times in either order.

#include "kiln/ops/conv/conv_transpose.h"

#include <type_traits>

#include "absl/strings/str_join.h"
#include "kiln/core/base/out_of_memory.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"
#include "kiln/ops/conv/parts/pixel_writer.h"
#include "kiln/ops/conv/transposed/dense_transposed.h"
#include "kiln/ops/conv/transposed/phase_convs.h"
#include "kiln/ops/conv/transposed/sliding_transposed.h"
#include "kiln/ops/epilogue/operand_store.h"
#include "kiln/ops/gemm/placeholders.h"
#include "kiln/ops/gemm/zero_point_steps.h"
#include "kiln/ops/pack/relayout.h"
#include "kiln/ops/runtime/resource_checks.h"

namespace kiln {
namespace {

struct TransposedLayer {
  const Context& context;
  const TransposedShape& shape;
  const ConvTransposeOptions& options;
  const TransposedMethod& method;
  const TensorView* unpacked_filter = nullptr;

  absl::Status Run(const TensorView& input, const MutableView& output,
                   absl::Span<const TensorView> operands, const Resources& resources) const {
    KILN_RETURN_IF_ERROR(CheckShare(kConvTransposeName, resources.share, resources.shares));
    return WithCall(input, output, operands, /*query_only=*/false, [&](const TransposedCall& call) {
      return call.pixels.empty() ? absl::OkStatus() : method.Run(call, resources);
    });
  }

  absl::StatusOr<int64_t> ScratchBytes(const TensorView& input, const MutableView& output,
                                       absl::Span<const TensorView> operands, int shares) const {
    KILN_RETURN_IF_ERROR(CheckShare(kConvTransposeName, 0, shares));
    return WithCall(input, output, operands, /*query_only=*/true, [&](const TransposedCall& call) {
      return call.pixels.empty() ? int64_t{0} : method.ScratchBytes(call, shares);
    });
  }

  absl::StatusOr<Description> Describe(const TensorView& input, const MutableView& output,
                                       absl::Span<const TensorView> operands) const {
    return WithCall(input, output, operands, /*query_only=*/true, [&](const TransposedCall& call) {
      return call.pixels.empty() ? Description{"The output is empty, so no kernel runs."}
                                 : method.Describe(call);
    });
  }

  template <typename Use>
  auto WithCall(const TensorView& input, const MutableView& output,
                absl::Span<const TensorView> operands, bool query_only, Use use) const
      -> std::invoke_result_t<Use, const TransposedCall&> try {
    KILN_ASSIGN_OR_RETURN(const Layout wanted, shape.OutputFor(input.layout()));
    KILN_RETURN_IF_ERROR(output.layout().Validate());
    if (output.layout().shape() != wanted.shape()) {
      return absl::InvalidArgumentError(StringPrintf(
          "%s: the output is %s, but the input %s and the filter %s need it to be [%s].",
          kConvTransposeName, output.layout().ToString(), input.layout().ToString(),
          shape.filter.ToString(), absl::StrJoin(wanted.shape(), ",")));
    }
    GemmCall pixels(kConvTransposeName,
                    KindOfProduct(input.dtype(), shape.filter.dtype, options.quantization), output,
                    shape.axes.channel);
    pixels.lhs.dtype = input.dtype();
    pixels.rhs.dtype = shape.filter.dtype;
    pixels.lhs.depth = pixels.rhs.depth = shape.most_taps() * shape.channels;
    if (!query_only) {
      KILN_RETURN_IF_ERROR(pixels.CheckOutput());
      KILN_RETURN_IF_ERROR(pixels.CheckApart("the input", input.data(), input.layout()));
      if (unpacked_filter != nullptr)
        KILN_RETURN_IF_ERROR(
            pixels.CheckApart("the filter", unpacked_filter->data(), shape.filter));
    }
    KILN_RETURN_IF_ERROR(FinishPixelCall(EngineOf(context), options.epilogue, options.quantization,
                                         operands, pixels));
    return use({input, output, operands, pixels});
  } catch (const std::bad_alloc&) {
    return OutOfMemoryError();
  }
};

template <typename Use>
auto WithOneShotLayer(const Context& context, const TensorView& filter,
                      const ConvTransposeOptions& options, Use use)
    -> std::invoke_result_t<Use, const TransposedLayer&> try {
  KILN_RETURN_IF_ERROR(context.status());
  KILN_ASSIGN_OR_RETURN(const TransposedShape shape, TransposedShape::Of(filter.layout(), options));
  if (SlidingTransposed::Suits(context, shape))
    return use({context, shape, options, SlidingTransposed(context, shape, filter), &filter});
  if (DenseTransposed::Suits(shape))
    return use({context, shape, options, DenseTransposed(context, shape, filter), &filter});
  return use({context, shape, options, PhaseConvs(context, shape, filter, options), &filter});
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace

absl::StatusOr<std::vector<int64_t>> ConvTransposeOutputShape(const Layout& input,
                                                              const Layout& filter,
                                                              const ConvTransposeOptions& options) {
  KILN_ASSIGN_OR_RETURN(const TransposedShape shape, TransposedShape::Of(filter, options));
  KILN_ASSIGN_OR_RETURN(const Layout output, shape.OutputFor(input));
  return std::vector<int64_t>(output.shape().begin(), output.shape().end());
}

absl::Status ConvTranspose(const Context& context, const TensorView& input,
                           const TensorView& filter, const MutableView& output,
                           const ConvTransposeOptions& options, const Resources& resources) {
  return WithOneShotLayer(context, filter, options, [&](const TransposedLayer& layer) {
    return layer.Run(input, output, {}, resources);
  });
}

absl::StatusOr<int64_t> ConvTransposeScratchBytes(const Context& context, const TensorView& input,
                                                  const TensorView& filter,
                                                  const MutableView& output,
                                                  const ConvTransposeOptions& options, int shares) {
  return WithOneShotLayer(context, filter, options, [&](const TransposedLayer& layer) {
    return layer.ScratchBytes(input, output, {}, shares);
  });
}

absl::StatusOr<Description> DescribeConvTranspose(const Context& context, const TensorView& input,
                                                  const TensorView& filter,
                                                  const MutableView& output,
                                                  const ConvTransposeOptions& options) {
  return WithOneShotLayer(context, filter, options, [&](const TransposedLayer& layer) {
    return layer.Describe(input, output, {});
  });
}

struct ConvTransposePlan::State {
  TransposedLayer layer() const { return {context, shape, options, *method}; }

  Context context;
  TransposedShape shape;
  ConvTransposeOptions options;
  OperandStore operands;
  std::unique_ptr<TransposedMethod> method;
};

absl::Status ConvTransposePlan::Run(const TensorView& input, const MutableView& output,
                                    absl::Span<const TensorView> operands,
                                    const Resources& resources) const try {
  return state_->layer().Run(input, output, operands, resources);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<int64_t> ConvTransposePlan::ScratchBytes(const TensorView& input,
                                                        const MutableView& output,
                                                        absl::Span<const TensorView> operands,
                                                        int shares) const {
  return WithOperandValues(operands, [&](absl::Span<const TensorView> values) {
    return state_->layer().ScratchBytes(input, output, values, shares);
  });
}

absl::Status ConvTransposePlan::WarmUp(const TensorView& input, const MutableView& output,
                                       absl::Span<const TensorView> operands,
                                       const Resources& resources) const {
  return WarmUpPlan(*this, input, output, operands, resources);
}

absl::StatusOr<Description> ConvTransposePlan::Describe(
    const TensorView& input, const MutableView& output,
    absl::Span<const TensorView> operands) const {
  return WithOperandValues(operands, [&](absl::Span<const TensorView> values) {
    return state_->layer().Describe(input, output, values);
  });
}

int64_t ConvTransposePlan::packed_bytes() const { return state_->method->packed_bytes(); }

absl::Status ConvTransposePlan::UnpackFilter(const MutableView& filter) const try {
  // f32 holds the values of every packed type.
  KILN_ASSIGN_OR_RETURN(Tensor values, Tensor::Zeros(DType::kF32, state_->shape.filter.shape()));
  KILN_ASSIGN_OR_RETURN(const MutableView view, values.MutableView());
  KILN_RETURN_IF_ERROR(state_->method->Unpack(view));
  return Relayout(view, filter);
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

absl::StatusOr<ConvTransposePlan> PlanConvTranspose(const Context& context,
                                                    const TensorView& filter,
                                                    const ConvTransposeOptions& options) try {
  KILN_RETURN_IF_ERROR(context.status());
  KILN_ASSIGN_OR_RETURN(const TransposedShape shape, TransposedShape::Of(filter.layout(), options));
  if (filter.data() == nullptr && !filter.layout().HasZeroExtent())
    return absl::InvalidArgumentError("PlanConvTranspose: the filter is null.");
  auto state =
      std::make_shared<ConvTransposePlan::State>(ConvTransposePlan::State{context, shape, options});
  KILN_RETURN_IF_ERROR(state->operands.Adopt("PlanConvTranspose", shape.groups * shape.outputs,
                                             state->options.epilogue, state->options.quantization));
  if (SlidingTransposed::Suits(context, shape))
    state->method = std::make_unique<SlidingTransposed>(state->context, state->shape, filter);
  else if (DenseTransposed::Suits(shape))
    state->method = std::make_unique<DenseTransposed>(state->context, state->shape, filter);
  else
    state->method =
        std::make_unique<PhaseConvs>(state->context, state->shape, filter, state->options);
  KILN_RETURN_IF_ERROR(state->method->Pack());
  return ConvTransposePlan(std::move(state));
} catch (const std::bad_alloc&) {
  return OutOfMemoryError();
}

}  // namespace kiln
