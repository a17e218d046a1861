#include "kiln/ops/frontends/onnxruntime/layers/convolution.h"

#include <optional>

#include "absl/strings/str_cat.h"
#include "kiln/ops/frontends/onnxruntime/errors.h"
#include "kiln/ops/frontends/onnxruntime/layers/images/copying.h"

namespace kiln::ort {
namespace {

// Without an image's shape, its sizes are taken to be multiples of the strides, as they mostly are.
ConvOptions WithGeometry(ConvOptions options, const ConvGeometry& geometry,
                         const Shape& image = {}) {
  options.order = ChannelOrder::kFirst;
  options.groups = geometry.groups;
  for (size_t axis = 0; axis < geometry.windows.size(); ++axis) {
    const AxisWindow& window = geometry.windows[axis];
    const Padding padding = window.PaddingFor(2 + axis < image.size() ? image[2 + axis] : 0);
    options.strides[axis] = window.stride;
    options.dilations[axis] = window.dilation;
    options.pad_before[axis] = padding.before;
    options.pad_after[axis] = padding.after;
  }
  return options;
}

// A tile reaches many channels of its output and its residual. If those lie a large power of two
// apart, they fall in a few cache sets, which made 3x3 layers 2.5x as slow with AVX-512 on Zen 5.
// Pointwise filters and small groups store along the rows instead.
bool ThrashesCache(const Layout& filter, const TensorView& y) {
  constexpr int64_t kAliasingBytes = 1024;
  constexpr int64_t kFewChannels = 8;
  return ElementsIn(filter.shape().subspan(2)) > 1 && filter.extents[1] > kFewChannels &&
         y.extent(1) > kFewChannels && y.stride(1) * BytesOf(y.dtype()) % kAliasingBytes == 0;
}

TensorView CopyToChannelsLast(Call& call, const TensorView& image, ElementType type) {
  const absl::Span<const int64_t> shape = image.layout().shape();
  const MutableView copy =
      call.Temporary(type, {shape.begin(), shape.end()}, /*channels_last=*/true).view();
  CopyImages(call, {{image, copy}});
  return copy;
}

ConvPlan SharedPlan(Session& session, const Value& filter, const ConvGeometry& geometry) {
  const ConvOptions options =
      WithGeometry({.fast_math = session.fast_math() && filter.is_float()}, geometry);
  std::string manner = absl::StrCat("filter ", options.groups);
  for (const auto& list :
       {options.strides, options.dilations, options.pad_before, options.pad_after})
    absl::StrAppend(&manner, ShapeText(list));
  return session.PackOnce({&filter}, manner, [&] {
    return PlanConv(session.context(), filter.constant().view(), options);
  });
}

}  // namespace

ConvGeometry ReadConvGeometry(const Node& node, const Shape& filter) {
  Require(filter.size() > 2, "its filter has no spatial axis");
  const Windows windows = ReadWindows(node, absl::MakeSpan(filter).subspan(2));
  // With a longer stride it may crop the image, where ONNX pads by nothing.
  for (const AxisWindow& window : windows) {
    Require(window.auto_pad == AutoPad::kNone || window.stride <= window.span() + 1,
            "ONNX Runtime has its own reading of this auto_pad");
  }
  return {windows, node.Int("group", 1)};
}

Convolution::Convolution(Session& session, const Node& node, const Value& filter, Fusion& fusion,
                         const Quantization& quantization)
    : geometry_(ReadConvGeometry(node, filter.constant().shape)),
      filter_(filter.constant().view().layout()),
      planned_(WithGeometry({}, geometry_)),
      plan_(Check(
          SharedPlan(session, filter, geometry_).WithEpilogue(fusion.epilogue(), quantization))),
      output_(fusion.output()) {}

Convolution::Convolution(ConvPlan plan, const Layout& filter, const ConvGeometry& geometry,
                         FusedOutput output)
    : geometry_(geometry),
      filter_(filter),
      planned_(WithGeometry({}, geometry)),
      plan_(std::move(plan)),
      output_(std::move(output)) {}

void Convolution::Run(Call& call, const Array& image) const {
  const ConvOptions due = WithGeometry({}, geometry_, image.shape);
  std::optional<ConvPlan> repadded;
  if (due.pad_before != planned_.pad_before || due.pad_after != planned_.pad_after)
    repadded = Check(plan_.WithPadding(due.pad_before, due.pad_after));
  const ConvPlan& plan = repadded ? *repadded : plan_;

  // With channels first, transposing bytes as a whole is far faster than gathering them.
  const auto is_worth_transposing = [&](const TensorView& view) {
    return !IsFloat(filter_.dtype) && view.rank() > 2 && view.extent(1) > 1 && view.stride(1) > 1;
  };
  TensorView x = image.view();
  if (is_worth_transposing(x)) x = CopyToChannelsLast(call, x, image.type);
  const std::vector<int64_t> extents = Check(ConvOutputShape(x.layout(), filter_, due));
  const Shape shape(extents.begin(), extents.end());
  const int64_t depth = ElementsIn(filter_.shape().subspan(1));
  output_.Write(call, shape, [&](const MutableView& y, absl::Span<const TensorView> operands) {
    const int64_t work = ElementsIn(shape) * (depth + kWorkPerByte * BytesOf(y.dtype()));
    const bool transposes =
        IsFloat(y.dtype()) ? ThrashesCache(filter_, y) : is_worth_transposing(y);
    const MutableView result =
        transposes ? call.Temporary(call.OutputType(0), shape, /*channels_last=*/true).view() : y;
    absl::InlinedVector<TensorView, 4> reordered(operands.begin(), operands.end());
    for (TensorView& operand : reordered) {
      if (operand.dtype() == DType::kF32 && operand.layout().shape() == y.layout().shape() &&
          ThrashesCache(filter_, operand)) {
        operand = CopyToChannelsLast(call, operand, kFloat);
      }
    }
    call.Share(work, [&](const Resources& share) { return plan.Run(x, result, reordered, share); });
    if (transposes) CopyImages(call, {{result, y}});
  });
}

Kernel EpilogueKernel(const Context& context, const Value& image, Fusion& fusion,
                      const Quantization& quantization) {
  const auto convolution_for =
      [context, is_float = image.is_float(), output = fusion.output(),
       options = ConvOptions{.epilogue = fusion.epilogue(), .quantization = quantization}](
          int rank, int64_t channels) {
        static constexpr float kFloatOne = 1;
        static constexpr int8_t kByteOne = 1;
        Shape shape(rank, 1);
        shape[0] = channels;
        const Shape strides(rank, 0);
        const TensorView ones = is_float ? TensorView(ViewNd(&kFloatOne, shape, strides))
                                         : TensorView(ViewNd(&kByteOne, shape, strides));
        const ConvGeometry geometry = {Windows(rank - 2), channels};
        return Convolution(Check(PlanConv(context, ones, WithGeometry(options, geometry))),
                           ones.layout(), geometry, output);
      };
  std::optional<Convolution> planned;
  if (fusion.channels() > 0) planned = convolution_for(image.rank(), fusion.channels());
  // Vectors fix the number of channels, and last only as long as `fusion` outside a plan.
  return [convolution_for, planned, channels = fusion.channels(), is_fixed = fusion.HasVectors(),
          output = fusion.output()](Call& call) {
    const Array x = call.Input(0);
    Require(x.rank() > 2, "an image does not have the axes that the model declares");
    if (x.size() == 0) return output.Write(call, x.shape, [](const auto&, auto) {});
    if (is_fixed || x.shape[1] == channels) return planned.value().Run(call, x);
    convolution_for(x.rank(), x.shape[1]).Run(call, x);
  };
}

}  // namespace kiln::ort
