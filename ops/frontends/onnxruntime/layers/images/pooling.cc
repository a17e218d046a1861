// Maxima and means, over windows or over whole spatial axes.

#include <algorithm>
#include <limits>

#include "kiln/ops/frontends/onnxruntime/layers/images/between.h"
#include "kiln/ops/frontends/onnxruntime/layers/images/resampling.h"
#include "kiln/ops/frontends/onnxruntime/layers/windows.h"

namespace kiln::ort {
namespace {

Combination CombinationOfPool(const Node& node) {
  const bool is_maximum = node.op.find("Max") != std::string::npos;
  const Combination combination = is_maximum ? Combination::kMaximum : Combination::kWeightedSum;
  Require(CanCombine(combination, node.input(0).type), "Kiln does not pool its type");
  return combination;
}

Resampling EmptyPooling(Combination combination, const Array& x) {
  Resampling pooling(combination, x.rank());
  if (combination == Combination::kMaximum) {
    pooling.fill = x.type == kFloat ? std::numeric_limits<float>::lowest()
                                    : (x.type == kInt8 ? std::numeric_limits<int8_t>::min() : 0);
  }
  return pooling;
}

struct PoolRules {
  bool rounds_up = false;       // The last window may reach past the padding.
  bool counts_padding = false;  // In the divisor of a mean.
};

AxisTaps TapsOfPool(const AxisWindow& window, int64_t size, PoolRules rules) {
  const Padding padding = window.PaddingFor(size);
  const int64_t room = padding.before + size + padding.after - window.span();
  // As in ONNX Runtime, an image that is too small by less than a stride still has a window.
  int64_t outputs =
      (rules.rounds_up && room > 0 ? room + window.stride - 1 : room) / window.stride + 1;
  if (rules.rounds_up && (outputs - 1) * window.stride >= padding.before + size) --outputs;
  Require(outputs >= 0, "an image is smaller than the window that pools it");

  AxisTaps taps;
  for (int64_t output = 0; output < outputs; ++output) {
    const int64_t start = output * window.stride - padding.before;
    const auto taps_before = [&](int64_t position) {
      return std::clamp<int64_t>((position - start + window.dilation - 1) / window.dilation, 0,
                                 window.taps);
    };
    const Range inside = {taps_before(0), taps_before(size)};
    const int64_t count = rules.counts_padding ? taps_before(size + padding.after) : inside.size();
    for (int64_t tap = inside.begin; tap < inside.end; ++tap)
      taps.Add({start + tap * window.dilation, 1 / static_cast<float>(count)});
    taps.EndOutput();
  }
  return taps;
}

}  // namespace

Pooling ReadPooling(const Node& node, Combination combination) {
  Require(node.optional_output(1) == nullptr, "it gives indices");
  const Windows windows = ReadWindows(node, node.Ints("kernel_shape"));
  const PoolRules rules = {node.Int("ceil_mode") != 0, node.Int("count_include_pad") != 0};
  for (const AxisWindow& window : windows) {
    Require(
        window.auto_pad == AutoPad::kNone || (window.dilation == 1 && window.taps >= window.stride),
        "ONNX Runtime has its own reading of this auto_pad");
  }
  return [combination, windows, rules](const Array& x) {
    Require(x.rank() == std::ssize(windows) + 2, "an image does not have its pooling's axes");
    Resampling pooling = EmptyPooling(combination, x);
    for (int axis = 2; axis < x.rank(); ++axis)
      pooling.axes[axis] = TapsOfPool(windows[axis - 2], x.shape[axis], rules);
    return pooling;
  };
}

Layer MatchPool(const Search&, const Node& node) {
  Layer layer = {.nodes = {&node},
                 .inputs = {&node.input(0)},
                 .outputs = {&node.output()},
                 .images = Images::kReducing};
  layer.kernel = [pooling = ReadPooling(node, CombinationOfPool(node))](Call& call) {
    const Array x = call.Input(0);
    pooling(x).Run(call, x);
  };
  return layer;
}

Layer MatchReduction(const Search&, const Node& node) {
  const Combination combination = CombinationOfPool(node);
  const int rank = node.input(0).rank();
  Require(rank >= 3 && rank <= 5, "it is not known to reduce an image");
  Shape axes = node.Ints("axes");
  if (node.op.starts_with("Global")) {
    for (int axis = 2; axis < rank; ++axis) axes.push_back(axis);
  } else if (const Value* given = node.optional_input(1)) {
    const std::vector<double> numbers = given->constant().Numbers();
    axes.assign(numbers.begin(), numbers.end());
  }
  axes = CheckedAxes(axes, rank, rank);
  const bool keeps_axes = node.Int("keepdims", 1) != 0;
  Require(std::ranges::min(axes) >= 2 && (keeps_axes || std::ssize(axes) == rank - 2),
          "its result is not an image or a vector of channels");

  Layer layer = LayerOfOneNode(node, Images::kReducing);
  layer.kernel = [combination, rank, axes, keeps_axes](Call& call) {
    const Array x = call.Input(0);
    Require(x.rank() == rank, "an image does not have the axes that the model declares");
    Resampling pooling = EmptyPooling(combination, x);
    if (combination == Combination::kMaximum && x.type == kFloat)
      pooling.fill = -std::numeric_limits<double>::infinity();
    for (const int64_t axis : axes)
      pooling.axes[axis] = TapsOfPool({.taps = x.shape[axis]}, x.shape[axis], {});
    const Shape shape = pooling.OutputShape(x.shape);
    Array y = call.Output(0, keeps_axes ? shape : Shape{shape[0], shape[1]});
    y.shape = shape;
    pooling.Run(call, x, y);
  };
  return layer;
}

}  // namespace kiln::ort
