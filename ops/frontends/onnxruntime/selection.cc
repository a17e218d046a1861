#include "kiln/ops/frontends/onnxruntime/selection.h"

#include <algorithm>
#include <map>
#include <ranges>

#include "absl/strings/str_cat.h"
#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"

namespace kiln::ort {
namespace {

using Reasons = std::map<const Node*, std::string>;

std::vector<Layer> MatchLayers(Session& session, const Graph& graph, Reasons& reasons) {
  Search search(session, graph);
  std::vector<Layer> layers;
  for (const MatcherRow& row : Matchers()) {
    for (const Node& node : graph.nodes()) {
      if (node.op != row.op || !search.IsFree(node)) continue;
      try {
        Layer layer = row.match(search, node);
        search.Take(layer);
        std::ranges::sort(layer.nodes, {}, &Node::position);
        layers.push_back(std::move(layer));
      } catch (const std::exception& refusal) {
        if (row.explains) reasons[&node] = refusal.what();
      }
    }
  }
  std::ranges::sort(layers, {}, [](const Layer& layer) { return layer.nodes.back()->position; });
  return layers;
}

// Drops the layers whose only merit is to keep images channels last, where they would not.
void DropStrayImageLayers(std::vector<Layer>& layers) {
  const auto meets = [](const std::vector<const Value*>& values,
                        const std::set<const Value*>& set) {
    return std::ranges::any_of(values, [&](const Value* value) { return set.contains(value); });
  };
  std::set<const Value*> convolved;
  for (Layer& layer : layers) {
    if (layer.images == Images::kNone) continue;
    if (layer.images == Images::kConvolution || meets(layer.inputs, convolved))
      convolved.insert(layer.outputs.begin(), layer.outputs.end());
    else
      layer.kernel = nullptr;
  }
  std::set<const Value*> awaited;
  for (Layer& layer : std::views::reverse(layers)) {
    if (layer.images == Images::kNone || !layer.kernel) continue;
    if (layer.images != Images::kBetween || meets(layer.outputs, awaited))
      awaited.insert(layer.inputs.begin(), layer.inputs.end());
    else
      layer.kernel = nullptr;
  }
  std::erase_if(layers, [](const Layer& layer) { return !layer.kernel; });
}

std::set<const Value*> ChannelsLastValues(const std::vector<Layer>& layers) {
  std::set<const Node*> handles_images;
  for (const Layer& layer : layers) {
    if (layer.images != Images::kNone)
      handles_images.insert(layer.nodes.begin(), layer.nodes.end());
  }
  const auto takes_either_order = [&](const Node* node) {
    return handles_images.contains(node) || node->op == "Shape" || node->op == "Size";
  };
  std::set<const Value*> values;
  for (const Layer& layer : layers) {
    if (layer.images == Images::kNone) continue;
    for (const Value* output : layer.outputs) {
      if (!output->is_graph_output && std::ranges::all_of(output->consumers, takes_either_order))
        values.insert(output);
    }
  }
  return values;
}

}  // namespace

Selection Select(Session& session, const Graph& graph) {
  Reasons reasons;
  Selection selection = {.layers = MatchLayers(session, graph, reasons)};
  DropStrayImageLayers(selection.layers);
  selection.channels_last = ChannelsLastValues(selection.layers);
  for (const Layer& layer : selection.layers) {
    for (const Node* node : layer.nodes) reasons.erase(node);
  }
  for (const Node& node : graph.nodes()) {
    if (reasons.contains(&node))
      selection.refusals.push_back(absl::StrCat(node.op, " \"", node.name, "\": ", reasons[&node]));
  }
  return selection;
}

}  // namespace kiln::ort
