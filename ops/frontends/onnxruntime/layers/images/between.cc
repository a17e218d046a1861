#include "kiln/ops/frontends/onnxruntime/layers/images/between.h"

#include <algorithm>
#include <numeric>
#include <string_view>
#include <utility>

#include "kiln/ops/frontends/onnxruntime/layers/quantized/elementwise_codes.h"

namespace kiln::ort {

Matcher MatcherOfImageOp(std::string_view op) {
  static constexpr std::pair<std::string_view, Matcher> kRows[] = {
      {"MaxPool", MatchPool},
      {"AveragePool", MatchPool},
      {"GlobalMaxPool", MatchReduction},
      {"GlobalAveragePool", MatchReduction},
      {"ReduceMax", MatchReduction},
      {"ReduceMean", MatchReduction},
      {"Resize", MatchResize},
      {"Upsample", MatchResize},
      {"Pad", MatchPad},
      {"Concat", MatchConcat},
      {"Split", MatchSplit},
      {"Slice", MatchSlice},
      {"DepthToSpace", MatchDepthToSpace},
  };
  for (const auto& [name, matcher] : kRows) {
    if (op == name) return matcher;
  }
  // The functions of one element that an epilogue lacks.
  static constexpr std::string_view kOthers[] = {
      "Abs", "Celu",       "Cos",  "Elu", "Erf",      "Exp",      "Log", "Mish",
      "Neg", "Reciprocal", "Selu", "Sin", "Softplus", "Softsign", "Sqrt"};
  return std::ranges::count(kOthers, op) > 0 ? MatchIndifferent : MatchElementwise;
}

Matcher MatcherBetweenConvolutions(const Search& search, const Node& node) {
  if (node.op == "Transpose") return MatchImageTranspose;
  if (std::ranges::none_of(node.inputs, [&](const Value* input) { return search.IsImage(input); }))
    return nullptr;
  const Matcher on_codes = MatcherOfElementwiseCodes(node);
  return on_codes != nullptr ? on_codes : MatcherOfImageOp(node.op);
}

Layer LayerOfOneNode(const Node& node, Images images) {
  Layer layer = {.nodes = {&node}, .inputs = {&node.input(0)}, .images = images};
  for (size_t index = 0; index < node.outputs.size(); ++index) layer.AddOutput(node.output(index));
  DTypeFor(node.input(0).type);  // Throws for a type that Kiln lacks.
  return layer;
}

ListArgument::ListArgument(Layer& layer, size_t input, const char* attribute) {
  const Node& node = *layer.nodes[0];
  if (const Value* value = node.optional_input(input)) input_ = layer.AddInput(*value);
  const auto found = node.attributes.find(attribute);
  if (found == node.attributes.end()) return;
  if (const auto* integers = std::get_if<Shape>(&found->second)) {
    attribute_.assign(integers->begin(), integers->end());
  } else if (const auto* floats = std::get_if<std::vector<float>>(&found->second)) {
    attribute_.assign(floats->begin(), floats->end());
  } else {
    attribute_ = {node.Float(attribute)};
  }
}

std::vector<double> ListArgument::Numbers(const Call& call) const {
  return input_ ? call.Input(*input_).Numbers() : attribute_;
}

Shape ListArgument::Integers(const Call& call) const {
  Shape integers;
  for (const double number : Numbers(call))
    integers.push_back(
        static_cast<int64_t>(std::clamp<double>(number, -kGreatestArgument, kGreatestArgument)));
  return integers;
}

int CheckedAxis(int64_t axis, int rank) {
  Require(axis >= -rank && axis < rank, "an axis is out of range");
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Shape CheckedAxes(Shape axes, int rank, size_t count) {
  if (axes.empty()) {
    axes.resize(count);
    std::iota(axes.begin(), axes.end(), 0);
  }
  for (int64_t& axis : axes) axis = CheckedAxis(axis, rank);
  for (const int64_t axis : axes)
    Require(std::ranges::count(axes, axis) == 1, "an axis is repeated");
  return axes;
}

}  // namespace kiln::ort
