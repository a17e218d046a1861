#include "kiln/ops/frontends/onnxruntime/layer.h"

#include <algorithm>

namespace kiln::ort {
namespace {

bool IsAmong(const auto& list, const auto* item) {
  return std::ranges::find(list, item) != list.end();
}

// ONNX Runtime refuses all of a provider's nodes if one group has a path that leaves it and
// comes back.
bool FeedsItself(const Layer& layer) {
  const int first = std::ranges::min(layer.nodes, {}, &Node::position)->position;
  const int last = std::ranges::max(layer.nodes, {}, &Node::position)->position;
  std::vector<bool> is_reached(last - first + 1);
  std::vector<const Node*> pending = layer.nodes;
  while (!pending.empty()) {
    const Node* node = pending.back();
    pending.pop_back();
    const bool is_outside = !IsAmong(layer.nodes, node);
    for (const Value* output : node->outputs) {
      if (output == nullptr) continue;
      for (const Node* next : output->consumers) {
        if (IsAmong(layer.nodes, next)) {
          if (is_outside) return true;
        } else if (next->position < last && !is_reached[next->position - first]) {
          is_reached[next->position - first] = true;
          pending.push_back(next);
        }
      }
    }
  }
  return false;
}

}  // namespace

int Layer::AddInput(const Value& value) {
  inputs.push_back(&value);
  return static_cast<int>(inputs.size()) - 1;
}

int Layer::AddOutput(const Value& value) {
  outputs.push_back(&value);
  return static_cast<int>(outputs.size()) - 1;
}

const Node* Search::SoleConsumer(const Value& value, std::string_view op) const {
  if (value.is_graph_output || value.consumers.size() != 1) return nullptr;
  const Node* node = value.consumers[0];
  return IsFree(*node) && (op.empty() || node->op == op) ? node : nullptr;
}

const Node* Search::ExclusiveProducer(const Value& value, std::string_view op) const {
  if (value.is_graph_output || value.consumers.size() != 1) return nullptr;
  const Node* node = value.producer;
  return node != nullptr && IsFree(*node) && node->op == op ? node : nullptr;
}

void Search::Take(const Layer& layer) {
  const auto is_inside = [&](const Node* node) { return IsAmong(layer.nodes, node); };
  for (const Node* node : layer.nodes) {
    Require(IsFree(*node), "another layer has one of its nodes");
    for (const Value* output : node->outputs) {
      if (output == nullptr || IsAmong(layer.outputs, output) ||
          layer.images == Images::kIndifferent)
        continue;
      Require(!output->is_graph_output && std::ranges::all_of(output->consumers, is_inside),
              "a value in the midst of it is read elsewhere");
    }
  }
  for (const Value* input : layer.inputs) {
    Require(!is_inside(input->producer) && std::ranges::any_of(input->consumers, is_inside),
            "it needs a value that is not among its nodes' inputs");
    if (input->is_constant) input->constant().bytes();  // Throws for a type that cannot be copied.
  }
  // A fused node is known by its outputs, and ONNX Runtime gives it only those that are read.
  const auto is_read = [](const Value* y) { return y->is_graph_output || !y->consumers.empty(); };
  Require(std::ranges::any_of(layer.outputs, is_read), "nothing reads its result");
  Require(!FeedsItself(layer), "one of its inputs depends on one of its outputs");
  for (const Node* node : layer.nodes) is_taken_[node->position] = true;
  if (layer.images == Images::kNone || layer.images == Images::kLeaving) return;
  for (const Value* output : layer.outputs) {
    if (!output->shape || output->rank() > 2) images_.insert(output);
  }
}

}  // namespace kiln::ort
