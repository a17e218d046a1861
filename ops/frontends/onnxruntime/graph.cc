#include "kiln/ops/frontends/onnxruntime/graph.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "kiln/ops/frontends/onnxruntime/errors.h"
#include "onnxruntime_cxx_api.h"

namespace kiln::ort {
namespace {

// An operator that ONNX has revised since this set may mean something else.
constexpr int kNewestOpset = 29;

template <typename T>
T SingleValue(Ort::ConstOpAttr attribute) {
  T value{};
  Ort::ThrowOnError(attribute.GetValue(value));
  return value;
}

template <typename T>
std::vector<T> ListOfValues(Ort::ConstOpAttr attribute) {
  std::vector<T> values;
  Ort::ThrowOnError(attribute.GetValueArray(values));
  return values;
}

Node::Attribute ReadAttribute(Ort::ConstOpAttr attribute) {
  switch (attribute.GetType()) {
    case ORT_OP_ATTR_INT:
      return SingleValue<int64_t>(attribute);
    case ORT_OP_ATTR_FLOAT:
      return SingleValue<float>(attribute);
    case ORT_OP_ATTR_STRING:
      return SingleValue<std::string>(attribute);
    case ORT_OP_ATTR_FLOATS:
      return ListOfValues<float>(attribute);
    case ORT_OP_ATTR_INTS: {
      const std::vector<int64_t> values = ListOfValues<int64_t>(attribute);
      return Shape(values.begin(), values.end());
    }
    default:
      return {};
  }
}

std::string QualifiedOp(Ort::ConstNode node) {
  const char* provider = nullptr;
  Ort::ThrowOnError(Ort::GetApi().Node_GetEpName(node, &provider));
  if ((provider != nullptr && *provider != 0) || node.GetSinceVersion() > kNewestOpset) return "";
  const std::string domain = node.GetDomain();
  if (domain.empty() || domain == "ai.onnx") return node.GetOperatorType();
  return absl::StrCat(domain, ".", node.GetOperatorType());
}

}  // namespace

Array ArrayOf(const OrtValue* value) {
  Array array;
  const int64_t* extents = nullptr;
  size_t rank = 0;
  Ort::ThrowOnError(
      Ort::GetApi().GetTensorElementTypeAndShapeDataReference(value, &array.type, &extents, &rank));
  array.shape.assign(extents, extents + rank);
  array.data =
      static_cast<std::byte*>(const_cast<void*>(Ort::ConstValue(value).GetTensorRawData()));
  return array;
}

int64_t Value::extent(int axis) const {
  if (!shape || axis >= rank()) return kUnknown;
  if (axis < 0) axis += rank();
  return axis < 0 ? 1 : (*shape)[axis];
}

Array Value::constant() const {
  if (!is_constant) throw std::runtime_error(absl::StrCat(name, " is not constant"));
  Ort::ConstValue value;
  Ort::ThrowOnError(Ort::ConstValueInfo(handle).GetInitializer(value));
  Require(value != nullptr, "a constant has no dense value");
  return ArrayOf(value);
}

std::optional<double> Value::scalar() const {
  if (!is_constant || constant().size() != 1) return std::nullopt;
  return constant().Numbers()[0];
}

const Value& Node::input(size_t index) const {
  Require(optional_input(index) != nullptr, "an input is missing");
  return *inputs[index];
}

const Value& Node::output(size_t index) const {
  Require(optional_output(index) != nullptr, "an output is missing");
  return *outputs[index];
}

void Node::RequireOnly(size_t known_inputs, std::initializer_list<std::string_view> known) const {
  for (size_t index = known_inputs; index < inputs.size(); ++index) {
    if (inputs[index] != nullptr) throw std::runtime_error(absl::StrCat("it has input ", index));
  }
  for (const auto& [key, value] : attributes) {
    if (std::ranges::find(known, key) == known.end())
      throw std::runtime_error(absl::StrCat("it has the attribute ", key));
  }
}

Graph::Graph(const OrtGraph* graph, absl::FunctionRef<bool(const std::string& name)> is_replaced) {
  for (const Ort::ConstNode& source : Ort::ConstGraph(graph).GetNodes()) {
    Node& node = nodes_.emplace_back(Node{.handle = source,
                                          .position = static_cast<int>(nodes_.size()),
                                          .name = source.GetName(),
                                          .op = QualifiedOp(source),
                                          .since_version = source.GetSinceVersion()});
    for (const Ort::ConstOpAttr& attribute : source.GetAttributes())
      node.attributes[attribute.GetName()] = ReadAttribute(attribute);
    for (const OrtValueInfo* input : source.GetInputs()) {
      Value* value = Intern(input);
      node.inputs.push_back(value);
      if (value != nullptr) value->consumers.push_back(&node);
    }
    for (const OrtValueInfo* input : source.GetImplicitInputs())
      Intern(input)->consumers.push_back(&node);
    for (const OrtValueInfo* output : source.GetOutputs()) {
      Value* value = Intern(output);
      node.outputs.push_back(value);
      if (value != nullptr) value->producer = &node;
    }
  }
  for (auto& [name, value] : values_) {
    value.is_replaced = value.is_constant && is_replaced(name);
    if (value.is_replaced) value.is_constant = false;
  }
}

Value* Graph::Intern(const OrtValueInfo* handle) {
  if (handle == nullptr) return nullptr;
  const Ort::ConstValueInfo source(handle);
  const auto [entry, is_new] = values_.try_emplace(source.GetName());
  Value& value = entry->second;
  if (!is_new) return &value;
  value.handle = handle;
  value.name = entry->first;
  value.is_graph_output = source.IsGraphOutput();
  value.is_constant = source.IsConstantInitializer();
  // A value may have no type at all, which this reports as an error.
  const OrtTypeInfo* type = nullptr;
  const Ort::Status typed(Ort::GetApi().GetValueInfoTypeInfo(handle, &type));
  if (!typed.IsOK() || type == nullptr ||
      Ort::ConstTypeInfo(type).GetONNXType() != ONNX_TYPE_TENSOR)
    return &value;
  const auto tensor = Ort::ConstTypeInfo(type).GetTensorTypeAndShapeInfo();
  value.type = tensor.GetElementType();
  if (tensor.HasShape()) {
    const std::vector<int64_t> extents = tensor.GetShape();
    value.shape.emplace(extents.begin(), extents.end());
  }
  return &value;
}

}  // namespace kiln::ort
