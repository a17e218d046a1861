// Pad. ONNX Runtime has already folded into a Conv any that adds a fixed number of zeros.

#include <algorithm>

#include "kiln/ops/frontends/onnxruntime/layers/images/between.h"
#include "kiln/ops/frontends/onnxruntime/layers/images/resampling.h"
#include "kiln/ops/frontends/onnxruntime/layers/windows.h"

namespace kiln::ort {
namespace {

// Negative padding crops, and does so first.
AxisTaps TapsOfPad(const std::string& mode, int64_t size, Padding padding) {
  const int64_t first = std::max<int64_t>(-padding.before, 0);
  const int64_t kept = size - first + std::min<int64_t>(padding.after, 0);
  const bool is_constant = mode == "constant";
  const bool reflects = mode == "reflect";
  Require(is_constant || kept > 0, "Pad has nothing to repeat");
  AxisTaps taps;
  for (int64_t output = 0; output < padding.before + size + padding.after; ++output) {
    int64_t position = output - padding.before - first;
    if (reflects && kept > 1) {
      const int64_t period = 2 * (kept - 1);
      position = std::abs(position) % period;
      position = std::min(position, period - position);
    } else if (!is_constant) {
      position = std::clamp<int64_t>(position, 0, kept - 1);
    }
    if (position >= 0 && position < kept) taps.Add({first + position});
    taps.EndOutput();
  }
  return taps;
}

}  // namespace

Layer MatchPad(const Search&, const Node& node) {
  const std::string mode = node.Text("mode", "constant");
  Require(node.since_version > 1 && (mode == "constant" || mode == "reflect" || mode == "edge"),
          "Kiln lacks its mode");
  Require(CanCombine(Combination::kMaximum, node.input(0).type), "Kiln does not pad its type");

  Layer layer = LayerOfOneNode(node);
  const ListArgument given_pads(layer, 1, "pads");
  const ListArgument given_value(layer, 2, "value");
  const ListArgument given_axes(layer, 3);
  layer.kernel = [=](Call& call) {
    const Array x = call.Input(0);
    const Shape pads = given_pads.Integers(call);
    const Shape axes = CheckedAxes(given_axes.Integers(call), x.rank(), x.rank());
    Require(x.rank() > 2 && pads.size() == 2 * axes.size(),
            "Pad needs an image, and two amounts for each axis");
    Shape shape = x.shape;
    for (size_t i = 0; i < pads.size(); ++i) shape[axes[i % axes.size()]] += pads[i];
    const Array y = call.Output(0, shape);
    if (y.size() == 0) return;

    Resampling padding(Combination::kMaximum, x.rank());
    if (const std::vector<double> value = given_value.Numbers(call); !value.empty())
      padding.fill = value[0];
    for (size_t i = 0; i < axes.size(); ++i) {
      const Padding ends = {pads[i], pads[axes.size() + i]};
      if (ends.before != 0 || ends.after != 0)
        padding.axes[axes[i]] = TapsOfPad(mode, x.shape[axes[i]], ends);
    }
    padding.Run(call, x, y);
  };
  return layer;
}

}  // namespace kiln::ort
