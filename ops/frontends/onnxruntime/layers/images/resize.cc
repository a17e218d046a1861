// Resize and Upsample, to the nearest pixel or linearly.

#include <algorithm>
#include <cmath>
#include <string_view>
#include <utility>

#include "kiln/ops/frontends/onnxruntime/layers/images/between.h"
#include "kiln/ops/frontends/onnxruntime/layers/images/resampling.h"

namespace kiln::ort {
namespace {

// These are in f32, as ONNX Runtime's are, so that the same ties arise.
struct ResizedAxis {
  float inputs;
  float outputs;
  float scale;
};

// Where an output position lies in the input.
using SourcePosition = float (*)(float position, ResizedAxis axis);
using NearestPosition = float (*)(float position, ResizedAxis axis);

constexpr std::pair<std::string_view, SourcePosition> kSourcePositions[] = {
    {"asymmetric", [](float x, ResizedAxis axis) { return x / axis.scale; }},
    {"half_pixel", [](float x, ResizedAxis axis) { return (x + 0.5F) / axis.scale - 0.5F; }},
    {"tf_half_pixel_for_nn", [](float x, ResizedAxis axis) { return (x + 0.5F) / axis.scale; }},
    {"pytorch_half_pixel",
     [](float x, ResizedAxis axis) {
       return axis.outputs > 1 ? (x + 0.5F) / axis.scale - 0.5F : 0;
     }},
    {"align_corners",
     [](float x, ResizedAxis axis) {
       return axis.outputs > 1 ? x * (axis.inputs - 1) / (axis.outputs - 1) : 0;
     }},
};

constexpr std::pair<std::string_view, NearestPosition> kNearestPositions[] = {
    {"floor", [](float x, ResizedAxis) { return std::floor(x); }},
    {"ceil", [](float x, ResizedAxis) { return std::ceil(x); }},
    {"round_prefer_floor", [](float x, ResizedAxis) { return -std::floor(0.5F - x); }},
    {"round_prefer_ceil", [](float x, ResizedAxis) { return std::round(x); }},
    // Before version 11, there was no choice.
    {"", [](float x, ResizedAxis axis) { return axis.scale < 1 ? std::ceil(x) : std::floor(x); }},
};

auto ResizeModeNamed(const auto& table, std::string_view name) {
  for (const auto& [key, function] : table) {
    if (key == name) return function;
  }
  throw std::runtime_error("Kiln lacks its mode");
}

struct Interpolation {
  AxisTaps Taps(int64_t inputs, int64_t outputs, float scale) const {
    Require(inputs > 0 || outputs == 0, "an empty image cannot be resized");
    const ResizedAxis axis = {static_cast<float>(inputs), static_cast<float>(outputs), scale};
    const auto index = [&](float x) { return std::min(static_cast<int64_t>(x), inputs - 1); };
    AxisTaps taps;
    for (int64_t output = 0; output < outputs; ++output) {
      const float x = std::clamp(source(static_cast<float>(output), axis), 0.0F, axis.inputs - 1);
      if (nearest != nullptr) {
        taps.Add({index(nearest(x, axis))});
      } else {
        const float fraction = x - std::floor(x);
        taps.Add({index(x), 1 - fraction});
        if (fraction != 0) taps.Add({index(x + 1), fraction});
      }
      taps.EndOutput();
    }
    return taps;
  }

  SourcePosition source;
  NearestPosition nearest = nullptr;  // Null if it is linear.
};

Interpolation ReadInterpolation(const Node& node) {
  const bool is_old = node.since_version < 11;
  const std::string mode = node.Text("mode", "nearest");
  Require((mode == "nearest" || mode == "linear") && node.Int("antialias") == 0 &&
              node.Text("keep_aspect_ratio_policy", "stretch") == "stretch",
          "Kiln lacks its mode");
  Interpolation interpolation = {ResizeModeNamed(
      kSourcePositions,
      node.Text("coordinate_transformation_mode", is_old ? "asymmetric" : "half_pixel"))};
  if (mode == "nearest") {
    interpolation.nearest = ResizeModeNamed(
        kNearestPositions, node.Text("nearest_mode", is_old ? "" : "round_prefer_floor"));
  }
  return interpolation;
}

}  // namespace

Layer MatchResize(const Search&, const Node& node) {
  const Interpolation interpolation = ReadInterpolation(node);
  const Combination combination =
      interpolation.nearest != nullptr ? Combination::kMaximum : Combination::kWeightedSum;
  Require(CanCombine(combination, node.input(0).type), "Kiln does not resize its type");

  // ONNX Runtime interpolates slowly with channels first, so that is taken even at a network's end.
  Layer layer =
      LayerOfOneNode(node, interpolation.nearest != nullptr ? Images::kBetween : Images::kReducing);
  const ListArgument given_scales(layer, node.since_version < 11 ? 1 : 2, "scales");
  const ListArgument given_sizes(layer, 3);
  layer.kernel = [=, given_axes = node.Ints("axes")](Call& call) {
    const Array x = call.Input(0);
    const std::vector<double> scales = given_scales.Numbers(call);
    const Shape sizes = given_sizes.Integers(call);
    const Shape axes = CheckedAxes(given_axes, x.rank(), x.rank());
    Require(x.rank() > 2 && (scales.empty() || sizes.empty()) &&
                scales.size() + sizes.size() == axes.size(),
            "Resize needs an image, and either a scale or a size for each axis");
    Shape shape = x.shape;
    std::vector<float> factors(x.rank(), 1);
    for (size_t i = 0; i < axes.size(); ++i) {
      const auto inputs = static_cast<float>(x.shape[axes[i]]);
      const float scale = sizes.empty() ? static_cast<float>(scales[i])
                                        : (inputs == 0 ? 1 : static_cast<float>(sizes[i]) / inputs);
      Require(scale > 0 && scale * inputs < 0x1p52, "Resize has a scale or a size out of range");
      factors[axes[i]] = scale;
      shape[axes[i]] = sizes.empty() ? static_cast<int64_t>(scale * inputs) : sizes[i];
    }
    const Array y = call.Output(0, shape);
    if (y.size() == 0) return;
    Resampling resizing(combination, x.rank());
    for (int axis = 0; axis < x.rank() && shape != x.shape; ++axis) {
      if (factors[axis] != 1 || shape[axis] != x.shape[axis])
        resizing.axes[axis] = interpolation.Taps(x.shape[axis], shape[axis], factors[axis]);
    }
    resizing.Run(call, x, y);
  };
  return layer;
}

}  // namespace kiln::ort
