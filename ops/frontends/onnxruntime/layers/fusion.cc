#include "kiln/ops/frontends/onnxruntime/layers/fusion.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_cat.h"
#include "kiln/ops/frontends/onnxruntime/layers/activation.h"

namespace kiln::ort {
namespace {

// An epilogue has at most 24 steps. A node makes up to four, and the layer has some of its own.
constexpr int kMostFusedNodes = 5;

}  // namespace

Fusion::Fusion(const Search& search, Layer& layer, ResultKind kind, int64_t channels)
    : search_(search), layer_(layer), channels_(channels), output_{kind} {
  layer.channels = channels;
}

Operand Fusion::OperandFor(const Value& value) {
  if (VariesOnlyByChannel(value)) return PerChannel(value.constant().Numbers());
  output_.operands.push_back(layer_.AddInput(value));
  return PerCall{own_slots_ + static_cast<int>(output_.operands.size()) - 1};
}

Operand Fusion::PerChannel(const std::vector<double>& values) {
  if (values.size() == 1) return static_cast<float>(values[0]);
  Require(std::ssize(values) == channels_, "a vector does not have a value for each channel");
  const std::vector<float>& floats = vectors_.emplace_back(values.begin(), values.end());
  return View(floats.data(), channels_);
}

void Fusion::AddNamedActivation(std::string_view name, float alpha, float beta) {
  if (name == "Relu")
    epilogue_.Relu();
  else if (name == "Sigmoid")
    epilogue_.Sigmoid();
  else if (name == "Tanh")
    epilogue_.Tanh();
  else if (name == "HardSwish")
    epilogue_.HardSwish();
  else if (name == "LeakyRelu")
    epilogue_.LeakyRelu(alpha);
  else if (name == "Clip")
    epilogue_.Clamp(alpha, beta);
  else if (name == "HardSigmoid")
    epilogue_.Multiply(alpha).Add(beta).Clamp(0.0, 1.0);
  else
    throw std::runtime_error(absl::StrCat("Kiln lacks the activation ", std::string(name)));
}

void Fusion::Extend(const Node* first) {
  for (int count = 0; count < kMostFusedNodes && result().type == kFloat; ++count) {
    if (ExtendOnce(count == 0 ? first : nullptr) == 0) return;
  }
}

int Fusion::ExtendOnce(const Node* first) {
  if (const std::optional<SpeltActivation> spelt = FindActivation(search_, result())) {
    (epilogue_.*spelt->append)();
    layer_.nodes.insert(layer_.nodes.end(), spelt->nodes.begin(), spelt->nodes.end());
    layer_.outputs[0] = spelt->output;
    return 1;
  }
  const Node* node = first != nullptr ? first : search_.SoleConsumer(result());
  if (node == nullptr || node->outputs.size() != 1) return 0;
  const bool is_arithmetic = AddArithmetic(*node);
  const bool is_fused =
      is_arithmetic ||
      (node->optional_input(0) == &result() &&
       (AddActivation(*node) || AddReshape(*node) || AddBatchNormalization(*node)));
  if (!is_fused) return 0;
  layer_.nodes.push_back(node);
  layer_.outputs[0] = &node->output();
  return is_arithmetic ? 1 : kMostStepsOfNode;
}

bool Fusion::VariesOnlyByChannel(const Value& value) const {
  if (!value.is_constant || value.rank() > std::max(result().rank(), 0)) {
    // A product whose operands are not both vectors has at least one axis.
    const bool is_row = value.is_constant && value.rank() == 1 && result().rank() == kUnknown;
    if (!is_row) return false;
  }
  const int64_t size = value.constant().size();
  if (size == 1) return true;
  if (output_.kind == ResultKind::kImage && result().rank() == kUnknown) return false;
  const int channel_axis = output_.kind == ResultKind::kRows ? -1 : 1 - result().rank();
  return size == channels_ && value.extent(channel_axis) == channels_;
}

bool Fusion::CanMeet(const Value& operand) const {
  if (VariesOnlyByChannel(operand)) return true;
  if (result().rank() > kMaxRank || operand.rank() > kMaxRank) return false;
  if (result().rank() == kUnknown || operand.rank() == kUnknown)
    return output_.kind == ResultKind::kRows && channels_ > 1;
  if (operand.rank() > result().rank()) return false;
  for (int axis = -operand.rank(); axis < 0; ++axis) {
    if (result().extent(axis) == 1 && operand.extent(axis) != 1) return false;
  }
  return true;
}

bool Fusion::AddArithmetic(const Node& node) {
  const bool is_binary = node.op == "Add" || node.op == "Sum" || node.op == "Sub" ||
                         node.op == "Mul" || node.op == "Div" || node.op == "Min" ||
                         node.op == "Max";
  // Before version 7, these broadcast by rules of their own.
  if (!is_binary || node.inputs.size() != 2 || node.since_version < 7) return false;
  const bool is_left = node.inputs[0] == &result();
  const Value& other = node.other_input(result());
  if (other.type != result().type || !CanMeet(other)) return false;
  if (node.op == "Div") {
    if (!is_left || !VariesOnlyByChannel(other)) return false;
    std::vector<double> reciprocals = other.constant().Numbers();
    for (double& value : reciprocals) value = 1 / value;
    const auto is_normal = [](double value) { return std::isnormal(static_cast<float>(value)); };
    if (!std::ranges::all_of(reciprocals, is_normal)) return false;
    epilogue_.Multiply(PerChannel(reciprocals));
  } else if (node.op == "Mul") {
    epilogue_.Multiply(OperandFor(other));
  } else if (node.op == "Sub") {
    is_left ? epilogue_.Subtract(OperandFor(other)) : epilogue_.SubtractFrom(OperandFor(other));
  } else if (node.op == "Min") {
    epilogue_.Min(OperandFor(other));
  } else if (node.op == "Max") {
    epilogue_.Max(OperandFor(other));
  } else {
    epilogue_.Add(OperandFor(other));
  }
  return true;
}

bool Fusion::AddActivation(const Node& node) {
  const Value* second = node.optional_input(1);
  if (node.op == "Relu" || node.op == "Sigmoid" || node.op == "Tanh" || node.op == "HardSwish") {
    AddNamedActivation(node.op, 0, 0);
  } else if (node.op == "LeakyRelu") {
    AddNamedActivation(node.op, node.Float("alpha", 0.01F), 0);
  } else if (node.op == "HardSigmoid") {
    AddNamedActivation(node.op, node.Float("alpha", 0.2F), node.Float("beta", 0.5F));
  } else if (node.op == "Clip") {
    const std::optional<ClipBounds> bounds = BoundsOfClip(node);
    if (!bounds) return false;
    epilogue_.Clamp(bounds->low, bounds->high);
  } else if (node.op == "PRelu") {
    if (node.since_version < 7 || !VariesOnlyByChannel(*second)) return false;
    epilogue_.LeakyRelu(OperandFor(*second));
  } else if (node.op == "Gelu" || node.op == "com.microsoft.Gelu") {
    node.Text("approximate") == "tanh" ? epilogue_.GeluTanh() : epilogue_.Gelu();
  } else if (node.op == "com.microsoft.BiasGelu" || node.op == "com.microsoft.FastGelu") {
    if (second != nullptr && !VariesOnlyByChannel(*second)) return false;
    if (second != nullptr) epilogue_.Bias(OperandFor(*second));
    node.op == "com.microsoft.FastGelu" ? epilogue_.GeluTanh() : epilogue_.Gelu();
  } else if (node.op == "Swish" || node.op == "com.microsoft.QuickGelu") {
    // x * sigmoid(alpha * x) is silu(alpha * x) / alpha.
    const float alpha = node.Float("alpha", node.op == "Swish" ? 1 : 1.702F);
    if (!std::isnormal(alpha)) return false;
    alpha == 1 ? epilogue_.Silu() : epilogue_.Multiply(alpha).Silu().Multiply(1 / alpha);
  } else {
    return false;
  }
  return true;
}

// ONNX Runtime folds it into a Conv that comes just before, but into nothing else.
bool Fusion::AddBatchNormalization(const Node& node) {
  if (node.op != "BatchNormalization" || node.Int("training_mode") != 0 ||
      node.Int("spatial", 1) != 1 || (output_.kind == ResultKind::kRows && result().rank() != 2)) {
    return false;
  }
  std::vector<std::vector<double>> given;
  for (int index = 1; index <= 4; ++index) {
    if (!node.input(index).is_constant || node.input(index).shape != Shape{channels_}) return false;
    given.push_back(node.input(index).constant().Numbers());
  }
  std::vector<double>& scale = given[0];
  const std::vector<double>& variance = given[3];
  for (int64_t i = 0; i < channels_; ++i)
    scale[i] /= std::sqrt(variance[i] + node.Float("epsilon", 1e-5F));
  epilogue_.Subtract(PerChannel(given[2])).Multiply(PerChannel(scale)).Add(PerChannel(given[1]));
  return true;
}

// Where shapes are fixed, ONNX Runtime turns MatMul and Add into a Gemm between two Reshapes.
bool Fusion::AddReshape(const Node& node) {
  if (node.op != "Reshape" || output_.kind != ResultKind::kRows || !output_.operands.empty() ||
      node.optional_input(1) == nullptr || !node.input(1).is_constant) {
    return false;
  }
  const std::vector<double> extents = node.input(1).constant().Numbers();
  if (extents.empty() || extents.size() > kMaxRank || extents.back() != channels_ ||
      std::ranges::min(extents) <= 0) {
    return false;
  }
  output_.reshaped.emplace(extents.begin(), extents.end());
  return true;
}

}  // namespace kiln::ort
