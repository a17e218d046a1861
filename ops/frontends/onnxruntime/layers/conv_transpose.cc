// ConvTranspose with a constant filter of floats.

#include <algorithm>

#include "kiln/ops/frontends/onnxruntime/layers/convolution.h"
#include "kiln/ops/frontends/onnxruntime/layers/fusion.h"
#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"

namespace kiln::ort {
namespace {

// `sizes` is the node's output_shape, which may be empty.
ConvTransposeOptions ReadTransposedGeometry(const Node& node, const Shape& filter,
                                            const Shape& sizes) {
  const auto [windows, groups] = ReadConvGeometry(node, filter);
  const int axes = static_cast<int>(windows.size());
  Require(sizes.empty() || std::ssize(sizes) == axes, "its output_shape has the wrong length");
  const Shape output_padding = ReadInts(node, "output_padding", axes, 0);
  ConvTransposeOptions options = {.order = ChannelOrder::kFirst, .groups = groups};
  for (int axis = 0; axis < axes; ++axis) {
    const AxisWindow& window = windows[axis];
    int64_t& lengthening = options.output_padding[axis] = output_padding[axis];
    Padding padding = window.explicit_padding;
    // By how much the whole output is longer than the image's size times the stride.
    int64_t excess = window.span() + lengthening - window.stride;
    if (!sizes.empty()) {
      const int64_t size = node.input(0).extent(2 + axis);
      Require(size > 0, "it has an output_shape, and its image's size is not known");
      excess += size * window.stride - sizes[axis];
      padding = window.Divided(std::max<int64_t>(excess, 0));
      lengthening -= std::min<int64_t>(excess, 0);
    } else if (window.auto_pad != AutoPad::kNone) {
      Require(excess >= 0, "its auto_pad calls for negative padding");
      padding = window.Divided(excess);
    }
    options.strides[axis] = window.stride;
    options.dilations[axis] = window.dilation;
    options.pad_before[axis] = padding.before;
    options.pad_after[axis] = padding.after;
  }
  return options;
}

}  // namespace

Layer MatchConvTranspose(const Search& search, const Node& node) {
  const Value& image = node.input(0);
  RequireF32(image);
  const Array filter = node.input(1).constant();
  const Shape sizes = node.Ints("output_shape");
  const ConvTransposeOptions geometry = ReadTransposedGeometry(node, filter.shape, sizes);

  Layer layer = {.nodes = {&node},
                 .inputs = {&image},
                 .outputs = {&node.output()},
                 .images = Images::kConvolution};
  Fusion fusion(search, layer, ResultKind::kImage, filter.shape[1] * geometry.groups);
  if (const Value* bias = node.optional_input(2))
    fusion.epilogue().Bias(fusion.PerChannel(bias->constant().Numbers()));
  fusion.Extend();

  ConvTransposeOptions options = geometry;
  options.epilogue = fusion.epilogue();
  const ConvTransposePlan plan =
      Check(PlanConvTranspose(search.session().context(), filter.view(), options));
  layer.kernel = [plan, geometry, sizes, filter = filter.view().layout(),
                  output = fusion.output()](Call& call) {
    const Array input = call.Input(0);
    const TensorView x = input.view();
    const std::vector<int64_t> extents =
        Check(ConvTransposeOutputShape(x.layout(), filter, geometry));
    Require(std::equal(sizes.begin(), sizes.end(), extents.begin() + 2),
            "ConvTranspose's image does not have the size that the model declares");
    const Shape shape(extents.begin(), extents.end());
    output.Write(call, shape, [&](const MutableView& y, absl::Span<const TensorView> operands) {
      const int64_t work = input.size() * ElementsIn(filter.shape().subspan(1)) +
                           ElementsIn(shape) * kWorkPerByte * BytesOf(y.dtype());
      call.Share(work, [&](const Resources& share) { return plan.Run(x, y, operands, share); });
    });
  };
  return layer;
}

}  // namespace kiln::ort
