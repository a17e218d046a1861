#include "kiln/ops/frontends/onnxruntime/selection.h"

#include <algorithm>
#include <map>
#include <ranges>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kiln/ops/frontends/onnxruntime/layers/images/between.h"
#include "kiln/ops/frontends/onnxruntime/layers/images/joining.h"
#include "kiln/ops/frontends/onnxruntime/layers/matchers.h"

namespace kiln::ort {
namespace {

using Reasons = std::map<const Node*, std::string>;

std::vector<Layer> MatchLayers(Session& session, const Graph& graph, Reasons& reasons) {
  Search search(session, graph);
  std::vector<Layer> layers;
  const auto attempt = [&](const MatcherRow& row, const Node& node) {
    try {
      Layer layer = row.match(search, node);
      search.Take(layer);
      std::ranges::sort(layer.nodes, {}, &Node::position);
      layers.push_back(std::move(layer));
    } catch (const std::exception& refusal) {
      if (row.explains && *refusal.what() != 0) reasons.try_emplace(&node, refusal.what());
    }
  };
  for (const MatcherRow& row : Matchers()) {
    for (const Node& node : graph.nodes()) {
      if (node.op == row.op && search.IsFree(node)) attempt(row, node);
    }
  }
  // These go in the graph's order, since each makes images for the next.
  for (const Node& node : graph.nodes()) {
    if (!search.IsFree(node)) continue;
    if (const Matcher match = MatcherBetweenConvolutions(search, node))
      attempt({node.op, match, /*explains=*/false}, node);
  }
  std::ranges::sort(layers, {}, [](const Layer& layer) { return layer.nodes.back()->position; });
  return layers;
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
    if (layer.images == Images::kNone || layer.images == Images::kLeaving) continue;
    for (const Value* output : layer.outputs) {
      if (!output->is_graph_output && std::ranges::all_of(output->consumers, takes_either_order))
        values.insert(output);
    }
  }
  // One value that is channels first makes all those so that ONNX Runtime's nodes tie to it.
  const auto is_last = [&](const Value* value) { return values.contains(value); };
  for (size_t count = 0; std::exchange(count, values.size()) != values.size();) {
    for (const Layer& layer : layers) {
      if (layer.images != Images::kIndifferent) continue;
      if (std::ranges::all_of(layer.inputs, is_last) && is_last(layer.outputs[0])) continue;
      for (const Value* input : layer.inputs) values.erase(input);
      values.erase(layer.outputs[0]);
    }
  }
  return values;
}

// Drops the layers whose only merit is to keep images channels last, where they would not. Gives
// whether there were any.
bool DropStrayImageLayers(Selection& selection) {
  const auto meets = [](const std::vector<const Value*>& values,
                        const std::set<const Value*>& set) {
    return std::ranges::any_of(values, [&](const Value* value) { return set.contains(value); });
  };
  std::set<const Value*> convolved;
  for (Layer& layer : selection.layers) {
    if (layer.images == Images::kNone) continue;
    if (layer.images == Images::kConvolution || layer.images == Images::kEntering ||
        meets(layer.inputs, convolved)) {
      convolved.insert(layer.outputs.begin(), layer.outputs.end());
    } else {
      layer.kernel = nullptr;
    }
  }
  std::set<const Value*> awaited;
  for (Layer& layer : std::views::reverse(selection.layers)) {
    if (layer.images == Images::kNone || !layer.kernel) continue;
    const bool reads_last = meets(layer.inputs, selection.channels_last);
    const bool writes_last = meets(layer.outputs, selection.channels_last);
    const bool is_awaited = meets(layer.outputs, awaited);
    bool is_useful = true;
    if (layer.images == Images::kBetween || layer.images == Images::kIndifferent)
      is_useful = is_awaited && (reads_last || writes_last);
    if (layer.images == Images::kEntering) is_useful = is_awaited && writes_last;
    if (layer.images == Images::kReducing || layer.images == Images::kLeaving)
      is_useful = reads_last;
    if (is_useful)
      awaited.insert(layer.inputs.begin(), layer.inputs.end());
    else
      layer.kernel = nullptr;
  }
  return std::erase_if(selection.layers, [](const Layer& layer) { return !layer.kernel; }) > 0;
}

}  // namespace

Selection Select(Session& session, const Graph& graph) {
  Reasons reasons;
  Selection selection = {.layers = MatchLayers(session, graph, reasons)};
  do {
    selection.channels_last = ChannelsLastValues(selection.layers);
  } while (DropStrayImageLayers(selection));
  std::erase_if(selection.layers,
                [](const Layer& layer) { return layer.images == Images::kIndifferent; });
  JoinConvolutionsWithConcats(selection.layers);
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
