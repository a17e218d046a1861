// Runs a model in stock ONNX Runtime, with and without Kiln, and compares the results. It links
// nothing of Kiln's. The model has one float input, whose free dimensions are taken to be 1.
//
// Usage: onnxruntime_session /path/to/libkiln_onnxruntime.so MODEL.onnx

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <exception>
#include <iostream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace {

constexpr const char* kProvider = "KilnExecutionProvider";

void Append(Ort::Env& env, Ort::SessionOptions& options, std::string_view provider,
            const Ort::KeyValuePairs& settings) {
  for (const Ort::ConstEpDevice& device : env.GetEpDevices()) {
    if (device.EpName() == provider) options.AppendExecutionProvider_V2(env, {device}, settings);
  }
}

std::vector<float> FirstOutput(Ort::Session& session) {
  std::vector<int64_t> shape = session.GetInputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
  std::ranges::replace(shape, -1, 1);
  Ort::Value input = Ort::Value::CreateTensor<float>(Ort::AllocatorWithDefaultOptions(),
                                                     shape.data(), shape.size());
  std::fill_n(input.GetTensorMutableData<float>(),
              input.GetTensorTypeAndShapeInfo().GetElementCount(), 0.5F);

  const std::string input_name = session.GetInputNames().at(0);
  const std::string output_name = session.GetOutputNames().at(0);
  const char* const from = input_name.c_str();
  const char* const to = output_name.c_str();
  const std::vector<Ort::Value> outputs = session.Run(Ort::RunOptions(), &from, &input, 1, &to, 1);
  const auto* values = outputs[0].GetTensorData<float>();
  return {values, values + outputs[0].GetTensorTypeAndShapeInfo().GetElementCount()};
}

void Run(const char* library, const char* model) {
  Ort::Env env;
  env.RegisterExecutionProviderLibrary(kProvider, library);  // Once in a process.

  Ort::SessionOptions options;
  Ort::KeyValuePairs settings;
  settings.Add("fast_math", "0");
  Append(env, options, kProvider, settings);
  // Unless its own provider is named too, ONNX Runtime warns of the nodes that Kiln leaves.
  Append(env, options, "CPUExecutionProvider", Ort::KeyValuePairs());
  options.AddConfigEntry("session.record_ep_graph_assignment_info", "1");  // For the list below.
  Ort::Session session(env, model, options);

  for (const Ort::ConstEpAssignedSubgraph& subgraph : session.GetEpGraphAssignmentInfo()) {
    for (const Ort::ConstEpAssignedNode& node : subgraph.GetNodes()) {
      std::cout << node.GetOperatorType() << " runs on " << subgraph.GetEpName() << "\n";
    }
  }

  Ort::Session stock(env, model, Ort::SessionOptions());
  const auto close = [](float a, float b) { return std::abs(a - b) <= 1e-3F * (1 + std::abs(b)); };
  if (!std::ranges::equal(FirstOutput(session), FirstOutput(stock), close)) {
    throw std::runtime_error("the results differ");
  }
  std::cout << "The results agree.\n";
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "Usage: onnxruntime_session /path/to/libkiln_onnxruntime.so MODEL.onnx\n";
    return 2;
  }
  try {
    Run(argv[1], argv[2]);
  } catch (const std::exception& error) {
    std::cerr << error.what() << "\n";
    return 1;
  }
}
