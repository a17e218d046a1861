#include "kiln/ops/frontends/onnxruntime/layers/images/joining.h"

#include <algorithm>
#include <map>
#include <utility>

#include "kiln/ops/frontends/onnxruntime/layers/images/copying.h"

namespace kiln::ort {
namespace {

// The other inputs are copied one after another, and each walks the whole output.
constexpr int kMostCopiedParts = 2;

void CopyPart(Call& call) {
  const Array x = call.Input(0);
  CopyImages(call, {{x.view(), call.Output(0, x.shape).view()}});
}

void JoinWithConcat(Layer& concat, const std::map<const Value*, Layer*>& convolutions) {
  const int64_t axis = concat.nodes[0]->Int("axis", 1);
  const int rank = concat.outputs[0]->rank();
  if (rank < 3 || (axis != 1 && axis != 1 - rank)) return;
  int64_t all_channels = 0;
  int64_t copied = 0;
  for (const Value* input : concat.inputs) {
    if (input->extent(1) <= 0) return;
    all_channels += input->extent(1);
    if (!convolutions.contains(input)) ++copied;
  }
  if (copied > kMostCopiedParts || copied == std::ssize(concat.inputs)) return;

  std::vector<LayerPart> parts;
  Range channels = {0, 0};
  for (const Value* input : std::exchange(concat.inputs, {})) {
    channels = {channels.end, channels.end + input->extent(1)};
    Layer copy = {.inputs = {input}, .kernel = CopyPart};
    Layer& source = convolutions.contains(input) ? *convolutions.at(input) : copy;
    parts.push_back({std::exchange(source.kernel, nullptr), static_cast<int>(concat.inputs.size()),
                     channels, all_channels});
    concat.inputs.insert(concat.inputs.end(), source.inputs.begin(), source.inputs.end());
    concat.nodes.insert(concat.nodes.end(), source.nodes.begin(), source.nodes.end());
  }
  std::ranges::sort(concat.nodes, {}, &Node::position);
  concat.kernel = [parts](Call& call) {
    for (const LayerPart& part : parts) call.RunPart(part);
  };
}

}  // namespace

void JoinConvolutionsWithConcats(std::vector<Layer>& layers) {
  std::map<const Value*, Layer*> convolutions;
  for (Layer& layer : layers) {
    const Value* output = layer.outputs[0];
    if (layer.images == Images::kConvolution && output->is_float() && !output->is_graph_output &&
        output->consumers.size() == 1) {
      convolutions[output] = &layer;
    } else if (layer.nodes.size() == 1 && layer.nodes[0]->op == "Concat") {
      JoinWithConcat(layer, convolutions);
    }
  }
  std::erase_if(layers, [](const Layer& layer) { return !layer.kernel; });
}

}  // namespace kiln::ort
