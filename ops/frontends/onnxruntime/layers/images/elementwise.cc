// Elementwise nodes that follow no convolution, such as the gate of a squeeze-and-excite block.
// They become the epilogue of one that changes nothing: a depthwise filter of single ones.

#include <algorithm>

#include "kiln/ops/frontends/onnxruntime/layers/convolution.h"
#include "kiln/ops/frontends/onnxruntime/layers/fusion.h"
#include "kiln/ops/frontends/onnxruntime/layers/images/between.h"

namespace kiln::ort {
namespace {

// The input that is likeliest to have the result's shape.
const Value& WholeImageOf(const Search& search, const Node& node) {
  const auto merit = [&](const Value* value) {
    if (value == nullptr || !value->shape) return std::tuple(0, int64_t{0}, false);
    return std::tuple(value->rank(), int64_t{-std::ranges::count(*value->shape, 1)},
                      search.IsImage(value));
  };
  const Value* image = std::ranges::max(node.inputs, {}, merit);
  Require(image != nullptr && image->type == kFloat && image->rank() >= 3 && image->rank() <= 5,
          "it is not known to work on an image of floats");
  return *image;
}

}  // namespace

Layer MatchElementwise(const Search& search, const Node& node) {
  const Value& image = WholeImageOf(search, node);
  const int64_t channels =
      node.op == "BatchNormalization" ? node.input(1).extent(0) : image.extent(1);
  Layer layer = {.inputs = {&image}, .outputs = {&image}, .images = Images::kBetween};
  Fusion fusion(search, layer, ResultKind::kImage, channels);
  fusion.Extend(&node);
  Require(!layer.nodes.empty(), "it is no step of an epilogue");
  layer.kernel = EpilogueKernel(search.session().context(), image, fusion);
  return layer;
}

// A node of one image and some numbers stays with ONNX Runtime, whatever the order.
Layer MatchIndifferent(const Search&, const Node& node) {
  Layer layer = {.nodes = {&node},
                 .outputs = {&node.output()},
                 .images = Images::kIndifferent,
                 .kernel = [](Call&) {}};
  for (const Value* input : node.inputs) {
    if (input != nullptr && (input->rank() > 1 || !input->scalar())) layer.AddInput(*input);
  }
  Require(layer.inputs.size() == 1, "its elements' places matter");
  return layer;
}

}  // namespace kiln::ort
