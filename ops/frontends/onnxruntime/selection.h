#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_SELECTION_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_SELECTION_H_

#include <set>
#include <string>
#include <vector>

#include "kiln/ops/frontends/onnxruntime/graph.h"
#include "kiln/ops/frontends/onnxruntime/layer.h"

namespace kiln::ort {

// What Kiln takes of a graph.
struct Selection {
  std::vector<Layer> layers;  // In the order of their last nodes.
  // These pass only between layers that handle images. ONNX Runtime holds them in their usual
  // shapes, and never learns that their elements lie in another order.
  std::set<const Value*> channels_last;
  // For the log: a line for each product or convolution that is left, with the reason.
  std::vector<std::string> refusals;
};

Selection Select(Session& session, const Graph& graph);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_SELECTION_H_
