#ifndef KILN_OPS_FRONTENDS_ONNXRUNTIME_GRAPH_H_
#define KILN_OPS_FRONTENDS_ONNXRUNTIME_GRAPH_H_

// The graph that ONNX Runtime offers, in a form that is easy to match patterns on. It lives only
// while layers are being chosen, and so do the data of its constants: a kernel copies what it
// needs.

#include <cstdint>
#include <deque>
#include <initializer_list>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "kiln/ops/frontends/onnxruntime/array.h"

namespace kiln::ort {

struct Node;

// An extent that is known only in a run.
inline constexpr int64_t kUnknown = -1;

struct Value {
  const OrtValueInfo* handle = nullptr;
  std::string name;
  ElementType type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;  // Stays so unless it is a tensor.
  // What the model declares or implies. ONNX Runtime does not hold a run to it.
  std::optional<Shape> shape;
  const Node* producer = nullptr;
  // One entry for each use. A node whose body reads the value counts.
  std::vector<const Node*> consumers;
  bool is_graph_output = false;
  bool is_constant = false;
  // An initializer for which the session has other values, which only a run shows. It is not
  // constant.
  bool is_replaced = false;

  int rank() const { return shape ? static_cast<int>(shape->size()) : kUnknown; }
  // A negative axis counts from the last. Axes before the first have one element.
  int64_t extent(int axis) const;
  bool is_float() const { return type == kFloat || type == kHalf; }
  // Throws unless it is a constant.
  Array constant() const;
  // Of a constant that has one element.
  std::optional<double> scalar() const;
};

struct Node {
  using Attribute =
      std::variant<std::monostate, int64_t, float, std::string, Shape, std::vector<float>>;

  const OrtNode* handle = nullptr;
  int position = 0;  // In Graph::nodes().
  std::string name;
  // Such as "Conv" or "com.microsoft.FusedConv". It is empty for a node that Kiln may not take:
  // one that another provider has, or of a later operator set than Kiln knows.
  std::string op;
  int since_version = 0;
  std::vector<const Value*> inputs;  // Those that are left out are null.
  std::vector<const Value*> outputs;
  std::map<std::string, Attribute, std::less<>> attributes;

  // These two throw if it is left out.
  const Value& input(size_t index) const;
  const Value& output(size_t index = 0) const;
  const Value* optional_input(size_t index) const {
    return index < inputs.size() ? inputs[index] : nullptr;
  }
  const Value* optional_output(size_t index) const {
    return index < outputs.size() ? outputs[index] : nullptr;
  }
  // Of a node with two inputs.
  const Value& other_input(const Value& one) const { return input(inputs[0] == &one ? 1 : 0); }

  template <typename T>
  T Get(std::string_view attribute, const T& otherwise) const {
    const auto found = attributes.find(attribute);
    return found == attributes.end() ? otherwise : std::get<T>(found->second);
  }
  int64_t Int(std::string_view key, int64_t otherwise = 0) const { return Get(key, otherwise); }
  float Float(std::string_view key, float otherwise = 0) const { return Get(key, otherwise); }
  Shape Ints(std::string_view key) const { return Get(key, Shape()); }
  std::string Text(std::string_view key, const char* otherwise = "") const {
    return Get<std::string>(key, otherwise);
  }

  // Microsoft's operators gain inputs and attributes without a new version, so a matcher names
  // those that it knows, and this throws if there are others.
  void RequireOnly(size_t known_inputs, std::initializer_list<std::string_view> known) const;
};

class Graph {
 public:
  // `is_replaced` tells the initializers for which the session has other values.
  Graph(const OrtGraph* graph, absl::FunctionRef<bool(const std::string& name)> is_replaced);
  Graph(const Graph&) = delete;

  // Each comes after those that it reads from.
  const std::deque<Node>& nodes() const { return nodes_; }

 private:
  Value* Intern(const OrtValueInfo* handle);

  std::deque<Node> nodes_;
  std::map<std::string, Value> values_;
};

// The array in one of ONNX Runtime's values.
Array ArrayOf(const OrtValue* value);

}  // namespace kiln::ort

#endif  // KILN_OPS_FRONTENDS_ONNXRUNTIME_GRAPH_H_
