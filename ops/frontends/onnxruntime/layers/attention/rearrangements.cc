#include "kiln/ops/frontends/onnxruntime/layers/attention/rearrangements.h"

#include <algorithm>
#include <limits>
#include <map>
#include <numeric>

#include "absl/strings/str_cat.h"

namespace kiln::ort {
namespace {

using StepInputs = absl::Span<Rearranged* const>;

Shape IntegersIn(const Array& array) {
  return {array.as<int64_t>(), array.as<int64_t>() + array.size()};
}

// A list that older operator sets have as an attribute. Gives nothing unless it is constant.
std::optional<Shape> ConstantList(const Node& node, size_t input, std::string_view attribute) {
  const Value* value = node.optional_input(input);
  if (value == nullptr) return node.Ints(attribute);
  if (!value->is_constant || value->type != kInt64) return std::nullopt;
  return IntegersIn(value->constant());
}

// As Python slices do.
Range ClampedRange(int64_t begin, int64_t end, int64_t extent) {
  const auto clamp = [&](int64_t i) {
    return std::clamp<int64_t>(i < 0 ? i + extent : i, 0, extent);
  };
  return {clamp(begin), std::max(clamp(begin), clamp(end))};
}

void SqueezeAxes(Rearranged& value, Shape axes) {
  for (int64_t& axis : axes) axis = value.Axis(axis);
  Shape shape;
  for (int axis = 0; axis < value.rank(); ++axis) {
    if (std::ranges::count(axes, axis) == 0) shape.push_back(value.shape()[axis]);
  }
  value.Reshape(shape);
}

void UnsqueezeAxes(Rearranged& value, Shape axes) {
  Shape shape = value.shape();
  for (int64_t& axis : axes) axis += axis < 0 ? value.rank() + std::ssize(axes) : 0;
  std::ranges::sort(axes);
  for (const int64_t axis : axes) {
    Require(axis >= 0 && axis <= std::ssize(shape), "an axis to unsqueeze is out of range");
    shape.insert(shape.begin() + axis, 1);
  }
  value.Reshape(shape);
}

// Without `sizes`, the parts are equal, but for a shorter last one.
Range PartOfSplit(const Shape& sizes, int64_t parts, int64_t part, int64_t extent) {
  if (sizes.empty()) {
    const int64_t size = CeilDiv(extent, parts);
    return {part * size, std::min(extent, (part + 1) * size)};
  }
  Require(std::ssize(sizes) == parts && std::reduce(sizes.begin(), sizes.end()) == extent,
          "the parts of a Split do not make up its axis");
  const int64_t begin = std::reduce(sizes.begin(), sizes.begin() + part);
  return {begin, begin + sizes[part]};
}

Rearranged ListOfIntegers(Call& call, absl::Span<const int64_t> values) {
  const Array list = call.Temporary(kInt64, {std::ssize(values)});
  std::ranges::copy(values, list.as<int64_t>());
  return Rearranged(list);
}

}  // namespace

Shape ResolveShape(const Shape& from, const Array& wanted, bool allows_zero) {
  Shape shape = IntegersIn(wanted);
  for (size_t axis = 0; axis < std::min(shape.size(), from.size()); ++axis) {
    if (shape[axis] == 0 && !allows_zero) shape[axis] = from[axis];
  }
  if (const auto open = std::ranges::find(shape, -1); open != shape.end()) {
    *open = 1;
    // An empty array leaves the extent open, unless the zeros on both sides are passed over.
    const auto nonzero = [](const Shape& extents) {
      int64_t product = 1;
      for (const int64_t extent : extents) product *= extent == 0 ? 1 : extent;
      return product;
    };
    *open = (ElementsIn(shape) == 0 ? nonzero(from) : ElementsIn(from)) / nonzero(shape);
  }
  if (ElementsIn(shape) != ElementsIn(from) ||
      std::ranges::any_of(shape, [](int64_t extent) { return extent < 0; })) {
    throw std::runtime_error(
        absl::StrCat("cannot reshape ", ShapeText(from), " to ", ShapeText(IntegersIn(wanted))));
  }
  return shape;
}

Rearrangements::Step::Function Rearrangements::FunctionOf(const Node& node) {
  const ElementType type = node.optional_output(0) ? node.output().type : kInt8;
  if (type != kFloat && type != kHalf && type != kBool && type != kInt64) return nullptr;
  const int64_t axis = node.op == "Split" || node.op == "Gather" ? node.Int("axis") : 0;
  if (node.op == "Reshape" && node.inputs.size() == 2) {
    return [allows_zero = node.Int("allowzero") != 0](Call& call, Rearranged& value,
                                                      StepInputs inputs, int64_t) {
      value.Reshape(ResolveShape(value.shape(), inputs[1]->Contiguous(call), allows_zero));
    };
  }
  if (node.op == "Transpose" && !node.Ints("perm").empty()) {
    return [axes = node.Ints("perm")](Call& call, Rearranged& value, StepInputs, int64_t) {
      value.Permute(call, axes);
    };
  }
  if (node.op == "Expand") {
    return [](Call& call, Rearranged& value, StepInputs inputs, int64_t) {
      value.Expand(call, IntegersIn(inputs[1]->Contiguous(call)));
    };
  }
  if (node.op == "Squeeze" || node.op == "Unsqueeze") {
    const Shape axes = ConstantList(node, 1, "axes").value_or(Shape());
    if (axes.empty()) return nullptr;
    return [axes, change = node.op == "Squeeze" ? SqueezeAxes : UnsqueezeAxes](
               Call&, Rearranged& value, StepInputs, int64_t) { change(value, axes); };
  }
  if (node.op == "Split" && std::ranges::count(node.outputs, nullptr) == 0) {
    const std::optional<Shape> sizes = ConstantList(node, 1, "split");
    if (!sizes) return nullptr;
    return [axis, sizes = *sizes, parts = std::ssize(node.outputs)](Call& call, Rearranged& value,
                                                                    StepInputs, int64_t part) {
      const int along = value.Axis(axis);
      value.Slice(call, along, PartOfSplit(sizes, parts, part, value.shape()[along]));
    };
  }
  if (node.op == "Gather" && node.input(1).is_constant && node.input(1).rank() == 0) {
    const auto index = static_cast<int64_t>(node.input(1).constant().Numbers()[0]);
    return [axis, index](Call& call, Rearranged& value, StepInputs, int64_t) {
      const int along = value.Axis(axis);
      const int64_t first = index < 0 ? index + value.shape()[along] : index;
      value.Slice(call, along, {first, first + 1});
      SqueezeAxes(value, {along});
    };
  }
  if (node.op == "Slice") {
    const Shape begin = ConstantList(node, 1, "starts").value_or(Shape());
    const Shape end = ConstantList(node, 2, "ends").value_or(Shape());
    const std::optional<Shape> axes = ConstantList(node, 3, "axes");
    const std::optional<Shape> steps = ConstantList(node, 4, "steps");
    if (begin.size() != 1 || end.size() != 1 || !axes || (steps != Shape() && steps != Shape{1}))
      return nullptr;
    return [begin = begin[0], end = end[0], sliced = axes->empty() ? 0 : axes->front()](
               Call& call, Rearranged& value, StepInputs, int64_t) {
      const int along = value.Axis(sliced);
      value.Slice(call, along, ClampedRange(begin, end, value.shape()[along]));
    };
  }
  if (node.op == "Shape") {
    return [begin = node.Int("start"), end = node.Int("end", std::numeric_limits<int>::max())](
               Call& call, Rearranged& value, StepInputs, int64_t) {
      const Range axes = ClampedRange(begin, end, value.rank());
      value = ListOfIntegers(call, absl::MakeSpan(value.shape()).subspan(axes.begin, axes.size()));
    };
  }
  if (node.op == "Concat" && type == kInt64 && node.output().rank() == 1) {
    return [](Call& call, Rearranged& value, StepInputs inputs, int64_t) {
      Shape all;
      for (Rearranged* input : inputs) {
        const Shape part = IntegersIn(input->Contiguous(call));
        all.insert(all.end(), part.begin(), part.end());
      }
      value = ListOfIntegers(call, all);
    };
  }
  return nullptr;
}

Rearrangements::Rearrangements(const Search& search, Layer& layer,
                               absl::Span<const Value* const> operands) {
  // Later nodes are decided first, so a node's readers have all had their turn before it.
  std::map<int, const Node*, std::greater<>> pending;
  const auto consider = [&](absl::Span<const Value* const> values) {
    for (const Value* value : values) {
      if (value != nullptr && value->producer != nullptr)
        pending[value->producer->position] = value->producer;
    }
  };
  const auto is_inside = [&](const Node* node) {
    return std::ranges::count(layer.nodes, node) > 0;
  };
  const auto stays_inside = [&](const Value* value) {
    return value != nullptr && !value->is_graph_output &&
           std::ranges::all_of(value->consumers, is_inside);
  };
  std::vector<const Node*> nodes;
  for (consider(operands); !pending.empty();) {
    const Node* node = pending.extract(pending.begin()).mapped();
    if (!search.IsFree(*node) || !std::ranges::all_of(node->outputs, stays_inside) ||
        !FunctionOf(*node)) {
      continue;
    }
    layer.nodes.push_back(node);
    nodes.insert(nodes.begin(), node);
    consider(node->inputs);
  }

  std::map<const Value*, int> slots;
  const auto add_slot = [&](const Value* value) { slots.emplace(value, slots.size()); };
  const auto add_ports = [&](absl::Span<const Value* const> values) {
    for (const Value* value : values) {
      if (value == nullptr || is_inside(value->producer) || slots.contains(value)) continue;
      ports_.push_back(layer.AddInput(*value));
      add_slot(value);
    }
  };
  add_ports(operands);
  for (const Node* node : nodes) add_ports(node->inputs);
  for (const Node* node : nodes) {
    Step& step = steps_.emplace_back(Step{FunctionOf(*node), {}, std::ssize(node->outputs)});
    for (const Value* input : node->inputs) {
      if (input != nullptr) step.inputs.push_back(slots.at(input));
    }
    for (const Value* output : node->outputs) add_slot(output);
  }
  for (const Value* operand : operands) operands_.push_back(slots.at(operand));
}

Rearrangements::Operands Rearrangements::Run(Call& call) const {
  Slots slots;
  for (const int port : ports_) slots.emplace_back(call.Input(port));
  for (const Step& step : steps_) {
    for (int64_t output = 0; output < step.outputs; ++output) {
      absl::InlinedVector<Rearranged*, 8> inputs;
      for (const int slot : step.inputs) inputs.push_back(&slots[slot]);
      Rearranged value = *inputs[0];
      step.function(call, value, inputs, output);
      slots.push_back(std::move(value));
    }
  }
  Operands operands;
  for (const int slot : operands_) operands.push_back(slots[slot]);
  return operands;
}

}  // namespace kiln::ort
