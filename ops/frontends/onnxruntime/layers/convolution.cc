#include "kiln/ops/frontends/onnxruntime/layers/convolution.h"

#include <algorithm>

#include "kiln/ops/frontends/onnxruntime/errors.h"

namespace kiln::ort {

ConvOptions ReadConvGeometry(const Node& node, const Value& image, const Shape& filter) {
  const int axes = static_cast<int>(filter.size()) - 2;
  Require(axes >= 1 && axes <= 3, "it does not have one to three spatial axes");
  const auto list = [&](const char* name, int size, int64_t otherwise) {
    const Shape values = node.Ints(name);
    Require(values.empty() || std::ssize(values) == size, "an attribute has the wrong length");
    return values.empty() ? Shape(size, otherwise) : values;
  };
  const Shape taps(filter.begin() + 2, filter.end());
  Require(node.Get("kernel_shape", taps) == taps, "its kernel_shape is not that of its filter");
  const Shape strides = list("strides", axes, 1);
  const Shape dilations = list("dilations", axes, 1);
  const Shape pads = list("pads", 2 * axes, 0);
  const std::string padding = node.Text("auto_pad", "NOTSET");

  ConvOptions options = {.order = ChannelOrder::kFirst, .groups = node.Int("group", 1)};
  for (int axis = 0; axis < axes; ++axis) {
    const int64_t stride = options.strides[axis] = strides[axis];
    options.dilations[axis] = dilations[axis];
    if (padding == "SAME_UPPER" || padding == "SAME_LOWER") {
      const int64_t size = image.extent(2 + axis);
      Require(stride == 1 || (stride > 1 && size > 0), "its padding depends on the image's size");
      const int64_t last_step = stride == 1 ? 1 : (size - 1) % stride + 1;
      const int64_t total =
          std::max<int64_t>(0, (taps[axis] - 1) * dilations[axis] + 1 - last_step);
      options.pad_before[axis] = padding == "SAME_UPPER" ? total / 2 : total - total / 2;
      options.pad_after[axis] = total - options.pad_before[axis];
    } else if (padding != "VALID") {
      options.pad_before[axis] = pads[axis];
      options.pad_after[axis] = pads[axes + axis];
    }
  }
  return options;
}

Convolution::Convolution(const Context& context, const TensorView& filter,
                         const ConvOptions& options, FusedOutput output)
    : plan_(Check(PlanConv(context, filter, options))),
      filter_(filter.layout()),
      geometry_(options),
      output_(std::move(output)) {
  geometry_.epilogue = {};
  geometry_.quantization = {};
}

void Convolution::Run(Call& call, const Array& image) const {
  const TensorView x = image.view();
  const std::vector<int64_t> extents = Check(ConvOutputShape(x.layout(), filter_, geometry_));
  const Shape shape(extents.begin(), extents.end());
  const int64_t depth = ElementsIn(filter_.shape().subspan(1));
  output_.Write(call, shape, [&](const MutableView& y, absl::Span<const TensorView> operands) {
    const int64_t work = ElementsIn(shape) * (depth + kWorkPerByte * BytesOf(y.dtype()));
    call.Share(work, [&](const Resources& share) { return plan_.Run(x, y, operands, share); });
  });
}

}  // namespace kiln::ort
