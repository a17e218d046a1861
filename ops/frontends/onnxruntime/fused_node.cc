#include "kiln/ops/frontends/onnxruntime/fused_node.h"

#include <algorithm>

#include "kiln/ops/frontends/onnxruntime/provider.h"

namespace kiln::ort {
namespace {

void FindPorts(const std::vector<Ort::ConstValueInfo>& values,
               const std::vector<std::string>& names, std::vector<Port>& ports) {
  for (size_t index = 0; index < values.size(); ++index) {
    for (size_t port = 0; port < ports.size(); ++port) {
      if (names[port] == values[index].GetName()) ports[port].index = index;
    }
  }
}

}  // namespace

FusedNode::FusedNode(const Layer& layer, const std::set<const Value*>& channels_last,
                     Session& session, Copies& copies)
    : OrtNodeComputeInfo{.ort_version_supported = ORT_API_VERSION},
      kernel_(layer.kernel),
      session_(session) {
  for (const Value* input : layer.inputs) {
    input_names_.push_back(input->name);
    Port& port = ports_.inputs.emplace_back(Port{input->type, channels_last.contains(input)});
    if (!input->is_constant) continue;
    port.constant = input->constant();
    std::shared_ptr<Blob>& copy = copies[input];
    if (copy == nullptr) {
      copy = std::make_shared<Blob>(
          Check(Blob::CopyOf({port.constant->data, static_cast<size_t>(port.constant->bytes())})));
    }
    port.constant->data = constants_.emplace_back(copy)->data();
  }
  for (const Value* output : layer.outputs) {
    output_names_.push_back(output->name);
    ports_.outputs.push_back({output->type, channels_last.contains(output)});
  }

  // ONNX Runtime calls this while it creates the session, after it has offered every graph.
  CreateState = [](OrtNodeComputeInfo* self, OrtNodeComputeContext*, void** state) -> OrtStatus* {
    static_cast<FusedNode*>(self)->session_.FinishPacking();
    *state = nullptr;
    return nullptr;
  };
  ReleaseState = [](OrtNodeComputeInfo*, void*) {};
  Compute = [](OrtNodeComputeInfo* self, void*, OrtKernelContext* kernel) {
    return Guarded([&] {
      const FusedNode& node = *static_cast<FusedNode*>(self);
      Call call(kernel, node.ports_, node.session_.threads());
      node.kernel_(call);
    });
  };
}

void FusedNode::Bind(const OrtNode* fused) {
  FindPorts(Ort::ConstNode(fused).GetInputs(), input_names_, ports_.inputs);
  FindPorts(Ort::ConstNode(fused).GetOutputs(), output_names_, ports_.outputs);
  for (const Port& port : ports_.inputs)
    Require(port.index || port.constant, "ONNX Runtime left an input out of a fused node.");
}

}  // namespace kiln::ort
