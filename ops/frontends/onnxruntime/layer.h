#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYER_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYER_H_

// A layer is some nodes that run as one kernel, such as Conv, Add and Relu. ONNX Runtime fuses
// nothing that a provider has claimed, so each layer does its own fusing. It becomes one node of
// the session's graph, and ONNX Runtime allocates what passes between layers.

#include <set>
#include <string_view>
#include <vector>

#include "kiln/kiln.h"
#include "kiln/ops/frontends/onnxruntime/call.h"
#include "kiln/ops/frontends/onnxruntime/errors.h"
#include "kiln/ops/frontends/onnxruntime/graph.h"
#include "kiln/ops/frontends/onnxruntime/session.h"

namespace kiln::ort {

// A layer that handles images takes each input and output in either order of memory.
enum class Images : uint8_t {
  kNone,
  kConvolution,
  // These are taken only to keep images channels last.
  kBetween,   // After one convolution and before another.
  kReducing,  // After a convolution. Its output is the smaller, so its order matters less.
  kEntering,  // Before a convolution. Its input is no image.
  kLeaving,   // After a convolution. Its output is no image.
  // Its elementwise node stays with ONNX Runtime, which need not know the order, as long as all the
  // layer's inputs and outputs have the same. Its kernel never runs.
  kIndifferent,
};

struct Layer {
  // Each returns the number by which the kernel's Call knows the value. A constant is copied.
  int AddInput(const Value& value);
  int AddOutput(const Value& value);

  std::vector<const Node*> nodes;
  std::vector<const Value*> inputs;
  std::vector<const Value*> outputs;
  Images images = Images::kNone;
  Kernel kernel;
  int64_t channels = 0;  // Of the result, if the layer has an epilogue.
};

// ONNX Runtime runs most operators of f16 in f32, and keeps f32 between them. A layer in their
// midst would round to f16, and could overflow where ONNX Runtime does not.
inline void RequireF32(const Value& value) { Require(value.type == kFloat, "it is not of f32"); }
// For an operator that ONNX Runtime has in f16 as well. It still runs such a node in f32 if it has
// to run all its neighbours so.
void RequireF32OrKeptF16(const Node& node);

// The search of one graph for layers.
class Search {
 public:
  Search(Session& session, const Graph& graph)
      : session_(session), is_taken_(graph.nodes().size()) {}

  Session& session() const { return session_; }
  bool IsFree(const Node& node) const { return !node.op.empty() && !is_taken_[node.position]; }

  // Whether a layer that handles images makes the value, as an image.
  bool IsImage(const Value* value) const { return images_.contains(value); }
  bool HasImages() const { return !images_.empty(); }

  // The one node that reads a value, if no layer has it and the value is not the graph's output.
  // With `op`, it must also be of that operator.
  const Node* SoleConsumer(const Value& value, std::string_view op = "") const;
  // The node that makes a value, if it is of `op`, no layer has it, and the value has one use.
  const Node* ExclusiveProducer(const Value& value, std::string_view op) const;

  // Marks the layer's nodes. Throws unless they are free, and can become one node.
  void Take(const Layer& layer);

 private:
  Session& session_;
  std::vector<bool> is_taken_;
  std::set<const Value*> images_;
};

// Makes the layer that starts from a free node, with its weights packed, or throws the reason why
// the node is better left to ONNX Runtime.
using Matcher = Layer (*)(const Search& search, const Node& node);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_LAYER_H_
