#include <onnxruntime/core/session/onnxruntime_cxx_api.h>

#include <cstring>

#include "absl/strings/str_cat.h"
#include "kiln/bench/harness/threads.h"
#include "kiln/bench/peers/peers.h"
#include "kiln/bench/suites/cpuid_mask.h"
#include "kiln/core/format/quant_formats.h"

namespace kiln::bench {
namespace {

constexpr const char* kOnnxRuntime = "onnxruntime";
constexpr const char* kDomain = "com.microsoft";

using Sessions = std::vector<Ort::Session>;

// All sessions share its threads, as the layers of one model would.
Ort::Env& Environment() {
  static auto* const kEnvironment = [] {
    Ort::ThreadingOptions threads;
    threads.SetGlobalIntraOpNumThreads(static_cast<int>(AllowedCpus().size()));
    threads.SetGlobalInterOpNumThreads(1);
    auto* environment = new Ort::Env(threads, ORT_LOGGING_LEVEL_ERROR);
    environment->DisableTelemetryEvents();
    return environment;
  }();
  return *kEnvironment;
}

// A matrix of any number of rows.
std::vector<Ort::ValueInfo> Port(const char* name, int64_t cols) {
  const std::vector<std::string> axis_names = {"M", ""};
  const Ort::TensorTypeAndShapeInfo tensor(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, {-1, cols},
                                           &axis_names);
  std::vector<Ort::ValueInfo> ports;
  ports.emplace_back(name, Ort::TypeInfo::CreateTensorInfo(tensor.GetConst()).GetConst());
  return ports;
}

template <typename T>
void AddConstant(Ort::Graph& graph, const char* name, const void* data,
                 const std::vector<int64_t>& shape) {
  const Ort::AllocatorWithDefaultOptions allocator;
  Ort::Value value = Ort::Value::CreateTensor<T>(allocator, shape.data(), shape.size());
  std::memcpy(value.GetTensorMutableRawData(), data, value.GetTensorSizeInBytes());
  graph.AddInitializer(name, value, /*data_is_external=*/false);
}

// A model of one MatMulNBits. The session packs the weights.
Ort::Session Load(const LayerWeights& weights) {
  const int64_t blocks = std::ssize(weights.source.scales) / weights.n;
  const int64_t block_bytes = std::ssize(weights.source.codes) / std::ssize(weights.source.scales);
  std::vector<Ort::OpAttr> attributes;
  for (const auto& [name, value] : std::initializer_list<std::pair<const char*, int64_t>>{
           {"K", weights.k},
           {"N", weights.n},
           {"bits", 8 * block_bytes / kNBitsBlock},
           {"block_size", kNBitsBlock},
           {"accuracy_level", 4}}) {
    attributes.emplace_back(name, &value, 1, ORT_OP_ATTR_INT);
  }
  Ort::Node node("MatMulNBits", kDomain, "layer", {"A", "B", "scales"}, {"Y"}, attributes);
  std::vector<Ort::ValueInfo> inputs = Port("A", weights.k);
  std::vector<Ort::ValueInfo> outputs = Port("Y", weights.n);
  Ort::Graph graph;
  graph.SetInputs(inputs);
  graph.SetOutputs(outputs);
  AddConstant<uint8_t>(graph, "B", weights.source.codes.data(), {weights.n, blocks, block_bytes});
  AddConstant<float>(graph, "scales", weights.source.scales.data(), {weights.n, blocks});
  graph.AddNode(node);
  Ort::Model model({{"", 21}, {kDomain, 1}});
  model.AddGraph(graph);
  Ort::SessionOptions options;
  options.DisablePerSessionThreads();
  return {Environment(), model, options};
}

Ort::Value Matrix(float* data, int64_t rows, int64_t cols) {
  const std::array shape = {rows, cols};
  return Ort::Value::CreateTensor(Ort::MemoryInfo::CreateCpu(OrtDeviceAllocator, OrtMemTypeDefault),
                                  data, rows * cols, shape.data(), shape.size());
}

absl::Status ToStatus(const Ort::Exception& error) {
  return absl::InternalError(absl::StrCat(kOnnxRuntime, ": ", error.what()));
}

Contenders OnnxRuntimeLlmLayer(LayerProblem& problem) try {
  LayerWeights& weights = problem.weights();
  if (!IsNBits(weights.type.packed)) return std::vector<Contender>{};
  Environment();
  const auto load = [&] {
    Sessions sessions;
    while (sessions.size() < weights.copies) sessions.push_back(Load(weights));
    return sessions;
  };
  KILN_ASSIGN_OR_RETURN(const auto sessions, weights.Prepared<Sessions>(kOnnxRuntime, load));
  const auto bindings = std::make_shared<std::vector<Ort::IoBinding>>();
  for (Ort::Session& session : *sessions) {
    Ort::IoBinding& binding = bindings->emplace_back(session);
    binding.BindInput("A", Matrix(problem.a<float>(), problem.m(), weights.k));
    binding.BindOutput("Y", Matrix(problem.c<float>(), problem.m(), weights.n));
  }
  const auto call = [&problem, sessions, bindings, options = std::make_shared<Ort::RunOptions>()] {
    const size_t copy = problem.NextCopy();
    try {
      (*sessions)[copy].Run(*options, (*bindings)[copy]);
    } catch (const Ort::Exception& error) {
      return ToStatus(error);
    }
    return absl::OkStatus();
  };
  return std::vector<Contender>{{kOnnxRuntime, "MatMulNBits, accuracy_level 4", call}};
} catch (const Ort::Exception& error) {
  return ToStatus(error);
}

}  // namespace

Peer OnnxRuntime() {
  return {.name = kOnnxRuntime,
          .version = absl::StrCat("ONNX Runtime ", Ort::GetVersionString(),
                                  CpuidIsMasked() ? ", capped to AVX2" : ", not capped"),
          .llm_layer = OnnxRuntimeLlmLayer};
}

}  // namespace kiln::bench
