#include "kiln/ops/frontends/onnxruntime/layer.h"

#include <algorithm>
#include <array>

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

// Operators that ONNX Runtime has in f16 on any CPU. One that is missing here only costs speed.
bool RunsInF16(const Node* node) {
  static constexpr auto kOperators = std::to_array<std::string_view>(
      {"Attention", "Concat", "Expand", "Gather", "LayerNormalization", "Reshape",
       "RotaryEmbedding", "SimplifiedLayerNormalization", "Slice", "Split", "Squeeze", "Transpose",
       "Unsqueeze", "com.microsoft.GroupQueryAttention", "com.microsoft.MatMulNBits",
       "com.microsoft.RotaryEmbedding", "com.microsoft.SkipLayerNormalization",
       "com.microsoft.SkipSimplifiedLayerNormalization"});
  return std::ranges::find(kOperators, node->op) != kOperators.end();
}

}  // namespace

void RequireF32OrKeptF16(const Node& node) {
  Require(node.input(0).is_float(), "it is not of f32 or f16");
  const auto is_made = [](const Value* x) { return x != nullptr && x->producer != nullptr; };
  const auto comes_as_f16 = [&](const Value* x) {
    return is_made(x) && x->type == kHalf && RunsInF16(x->producer);
  };
  const auto leaves_as_f16 = [](const Value* y) {
    return y != nullptr && (y->is_graph_output || std::ranges::any_of(y->consumers, RunsInF16));
  };
  Require(node.input(0).type == kFloat || std::ranges::none_of(node.inputs, is_made) ||
              std::ranges::any_of(node.inputs, comes_as_f16) ||
              std::ranges::any_of(node.outputs, leaves_as_f16),
          "it is of f16, and ONNX Runtime may run it and its neighbours in f32");
}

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
