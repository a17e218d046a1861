#include "kiln/ops/frontends/onnxruntime/layers/windows.h"

#include <algorithm>
#include <limits>

#include "kiln/ops/frontends/onnxruntime/errors.h"

namespace kiln::ort {

Padding AxisWindow::PaddingFor(int64_t size) const {
  if (auto_pad == AutoPad::kNone) return explicit_padding;
  const int64_t from_last_start = (size + stride - 1) % stride + 1;
  return Divided(std::max<int64_t>(0, span() - from_last_start));
}

Padding AxisWindow::Divided(int64_t total) const {
  const int64_t before = auto_pad == AutoPad::kSameUpper ? total / 2 : total - total / 2;
  return {before, total - before};
}

Windows ReadWindows(const Node& node, absl::Span<const int64_t> taps) {
  const int axes = static_cast<int>(taps.size());
  Require(axes >= 1 && axes <= 3, "it does not have one to three spatial axes");
  Require(!node.attributes.contains("kernel_shape") ||
              std::ranges::equal(node.Ints("kernel_shape"), taps),
          "its kernel_shape is not that of its filter");
  const Shape strides = ReadInts(node, "strides", axes, 1);
  const Shape dilations = ReadInts(node, "dilations", axes, 1);
  const Shape pads = ReadInts(node, "pads", 2 * axes, 0);
  const std::string auto_pad = node.Text("auto_pad");

  Windows windows;
  for (int axis = 0; axis < axes; ++axis) {
    AxisWindow& window =
        windows.emplace_back(AxisWindow{taps[axis], strides[axis], dilations[axis]});
    const auto figures = {window.taps - 1, window.stride - 1, window.dilation - 1, pads[axis],
                          pads[axes + axis]};
    Require(std::min(figures) >= 0 && std::max(figures) < std::numeric_limits<int32_t>::max(),
            "its window is out of range");
    if (auto_pad == "SAME_UPPER")
      window.auto_pad = AutoPad::kSameUpper;
    else if (auto_pad == "SAME_LOWER")
      window.auto_pad = AutoPad::kSameLower;
    else if (auto_pad != "VALID")
      window.explicit_padding = {pads[axis], pads[axes + axis]};
  }
  return windows;
}

Shape ReadInts(const Node& node, const char* attribute, int size, int64_t otherwise) {
  const Shape values = node.Ints(attribute);
  Require(values.empty() || std::ssize(values) == size, "an attribute has the wrong length");
  return values.empty() ? Shape(size, otherwise) : values;
}

}  // namespace kiln::ort
