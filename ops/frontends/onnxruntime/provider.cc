#include "kiln/ops/frontends/onnxruntime/provider.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_join.h"
#include "kiln/ops/frontends/onnxruntime/fused_node.h"
#include "kiln/ops/frontends/onnxruntime/selection.h"

namespace kiln::ort {
namespace {

std::string Summary(const Layer& layer, const Selection& selection) {
  const auto op = [](std::string* text, const Node* node) { text->append(node->op); };
  const Value* output = layer.outputs[0];
  return absl::StrCat(absl::StrJoin(layer.nodes, "+", op), " -> \"", output->name, "\"",
                      selection.channels_last.contains(output) ? ", channels last" : "");
}

// A provider is shown the model's own values, even where AddInitializer has given others, and no
// call lists those. But adding a name a second time fails, so a copy of the options can tell. Each
// name may be asked about once.
bool HasInitializer(Ort::SessionOptions& copy, const std::string& name) {
  float unread = 0;
  const auto cpu = Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault);
  const Ort::Value value = Ort::Value::CreateTensor(cpu, &unread, 1, nullptr, 0);
  return !Ort::Status(Ort::GetApi().AddInitializer(copy, name.c_str(), value)).IsOK();
}

}  // namespace

Provider::Provider(const OrtSessionOptions* options, const OrtLogger* logger,
                   std::string_view host_version)
    : OrtEp{.ort_version_supported = ORT_API_VERSION},
      logger_(logger),
      options_(Ort::ConstSessionOptions(options).Clone()),
      session_(options),
      takes_one_offer_(host_version >= "1.24.0" && host_version < "1.24.4") {
  // With these, a compiled model is saved, or only such a one is run.
  for (const char* key : {"ep.context_enable", "session.disable_model_compile"}) {
    if (session_.Setting(key, "0") != "1") continue;
    stands_aside_ = true;
    Log(absl::StrCat("Kiln stands aside, since ", key, " is set and its layers cannot be saved"),
        ORT_LOGGING_LEVEL_WARNING);
  }
  GetName = [](const OrtEp*) noexcept { return +kProviderName; };
  GetCapability = [](OrtEp* self, const OrtGraph* graph, OrtEpGraphSupportInfo* claims) noexcept {
    return Guarded([&] { static_cast<Provider*>(self)->Claim(graph, claims); });
  };
  Compile = [](OrtEp* self, const OrtGraph**, const OrtNode** fused, size_t count,
               OrtNodeComputeInfo** nodes, OrtNode**) noexcept {
    return Guarded([&] {
      for (size_t i = 0; i < count; ++i) nodes[i] = static_cast<Provider*>(self)->Bind(fused[i]);
    });
  };
  ReleaseNodeComputeInfos = [](OrtEp*, OrtNodeComputeInfo**, size_t) noexcept {};
}

Provider::~Provider() = default;

void Provider::Claim(const OrtGraph* offered, OrtEpGraphSupportInfo* claims) {
  claimed_.clear();
  if (stands_aside_) return;
  if (takes_one_offer_ && Ort::ConstGraph(offered).GetParentNode())
    return Log("Kiln leaves a subgraph, since taking that needs ONNX Runtime 1.24.4");
  if (takes_one_offer_ && !compiled_.empty()) return;
  Ort::SessionOptions copy = options_.Clone();
  const Graph graph(offered, [&](const std::string& name) {
    if (!HasInitializer(copy, name)) return false;
    if (!std::exchange(has_warned_of_initializers_, true)) {
      Log(absl::StrCat("Kiln cannot pack the weights that AddInitializer gave, such as \"", name,
                       "\", so their nodes stay with ONNX Runtime"),
          ORT_LOGGING_LEVEL_WARNING);
    }
    return true;
  });
  const Selection selection = Select(session_, graph);
  // After inlining a function, ONNX Runtime offers the graph again. The log has said it all.
  const auto is_assigned = [](const Node& node) { return node.op.empty(); };
  if (selection.layers.empty() && !compiled_.empty() &&
      std::ranges::any_of(graph.nodes(), is_assigned))
    return;
  FusedNode::Copies copies;
  size_t taken = 0;
  for (const Layer& layer : selection.layers) {
    const auto fused =
        std::make_shared<FusedNode>(layer, selection.channels_last, session_, copies);
    for (const Value* output : layer.outputs) claimed_[output->name] = fused;
    std::vector<const OrtNode*> nodes;
    nodes.reserve(layer.nodes.size());
    for (const Node* node : layer.nodes) nodes.push_back(node->handle);
    const bool drops_initializers = std::ranges::none_of(layer.inputs, &Value::is_replaced);
    const OrtNodeFusionOptions fusion = {ORT_API_VERSION, drops_initializers};
    Ort::ThrowOnError(Ort::GetEpApi().EpGraphSupportInfo_AddNodesToFuse(claims, nodes.data(),
                                                                        nodes.size(), &fusion));
    Log(absl::StrCat("Kiln takes ", Summary(layer, selection)));
    taken += nodes.size();
  }
  for (const std::string& refusal : selection.refusals) Log(absl::StrCat("Kiln leaves ", refusal));
  Log(absl::StrCat("Kiln ", Version(), " runs ", taken, " of ", graph.nodes().size(), " nodes, as ",
                   selection.layers.size(), " layers, with ",
                   IsaName(session_.context().info().isa),
                   session_.fast_math() ? " and fast_math" : ""));
}

OrtNodeComputeInfo* Provider::Bind(const OrtNode* fused) {
  const Ort::ConstNode node(fused);
  compiled_.push_back(claimed_.at(node.GetOutputs().at(0).GetName()));
  compiled_.back()->Bind(fused);
  return compiled_.back().get();
}

void Provider::Log(const std::string& message, OrtLoggingLevel level) const {
  ORT_CXX_LOG_NOEXCEPT(logger_, level, message.c_str());
}

}  // namespace kiln::ort
