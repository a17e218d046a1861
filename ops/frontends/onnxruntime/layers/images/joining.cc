#include "kiln/ops/frontends/onnxruntime/layers/images/joining.h"

#include <algorithm>
#include <map>
#include <optional>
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

struct ConcatenatedPart {
  // A convolution's are its filter's. Those that the model declares may be wrong.
  int64_t ChannelsIn(const Call& call) const {
    if (channels) return *channels;
    const Array x = call.Input(first_input);
    Require(x.rank() > 2, "Concat's inputs differ in rank");
    return x.shape[1];
  }

  Kernel kernel;
  int first_input;
  std::optional<int64_t> channels;
};

void JoinWithConcat(Layer& concat, const std::map<const Value*, Layer*>& convolutions) {
  const int64_t axis = concat.nodes[0]->Int("axis", 1);
  const int rank = concat.outputs[0]->rank();
  if (rank < 3 || (axis != 1 && axis != 1 - rank)) return;
  const int64_t copied = std::ranges::count_if(
      concat.inputs, [&](const Value* input) { return !convolutions.contains(input); });
  if (copied > kMostCopiedParts || copied == std::ssize(concat.inputs)) return;

  std::vector<ConcatenatedPart> parts;
  for (const Value* input : std::exchange(concat.inputs, {})) {
    Layer copy = {.inputs = {input}, .kernel = CopyPart};
    Layer& source = convolutions.contains(input) ? *convolutions.at(input) : copy;
    parts.push_back({std::exchange(source.kernel, nullptr), static_cast<int>(concat.inputs.size()),
                     &source == &copy ? std::nullopt : std::optional(source.channels)});
    concat.inputs.insert(concat.inputs.end(), source.inputs.begin(), source.inputs.end());
    concat.nodes.insert(concat.nodes.end(), source.nodes.begin(), source.nodes.end());
  }
  std::ranges::sort(concat.nodes, {}, &Node::position);
  concat.kernel = [parts](Call& call) {
    int64_t all_channels = 0;
    for (const ConcatenatedPart& part : parts) all_channels += part.ChannelsIn(call);
    Range channels = {0, 0};
    for (const ConcatenatedPart& part : parts) {
      channels = {channels.end, channels.end + part.ChannelsIn(call)};
      if (part.channels || !channels.empty())
        call.RunPart({part.kernel, part.first_input, channels, all_channels});
    }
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
