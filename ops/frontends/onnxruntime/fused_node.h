#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_FUSED_NODE_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_FUSED_NODE_H_

#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "kiln/ops/frontends/onnxruntime/call.h"
#include "kiln/ops/frontends/onnxruntime/layer.h"

namespace kiln::ort {

// A layer as ONNX Runtime runs it. It needs nothing of the graph that it came from.
class FusedNode : public OrtNodeComputeInfo {
 public:
  // A graph's layers share their copies of its constants, such as a table of rotations.
  using Copies = std::map<const Value*, std::shared_ptr<Blob>>;

  FusedNode(const Layer& layer, const std::set<const Value*>& channels_last, Session& session,
            Copies& copies);

  // Finds the layer's inputs and outputs among those of the node that ONNX Runtime made for it.
  void Bind(const OrtNode* fused);

 private:
  Kernel kernel_;
  Session& session_;
  Ports ports_;
  std::vector<std::string> input_names_;
  std::vector<std::string> output_names_;
  std::vector<std::shared_ptr<Blob>> constants_;
};

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_FUSED_NODE_H_
