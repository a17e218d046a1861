#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <array>
#include <deque>
#include <new>
#include <optional>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/ops/python/boundary.h"

namespace kiln::python {
namespace {

struct Activation {
  const char* name;
  Epilogue& (Epilogue::*append)();
};
constexpr Activation kActivations[] = {
    {"relu", &Epilogue::Relu}, {"gelu", &Epilogue::Gelu},       {"gelu_tanh", &Epilogue::GeluTanh},
    {"silu", &Epilogue::Silu}, {"sigmoid", &Epilogue::Sigmoid}, {"tanh", &Epilogue::Tanh}};

void AppendActivation(nb::handle activation, Epilogue& epilogue) {
  std::string names;
  for (const auto& [name, append] : kActivations) {
    if (activation.equal(nb::str(name))) return static_cast<void>((epilogue.*append)());
    absl::StrAppend(&names, name, ", ");
  }
  Check(absl::InvalidArgumentError(
      absl::StrFormat("activation is %s. Use %sor None.", nb::repr(activation).c_str(), names)));
}

// `steps` is (bias, activation, a_zero_point, w_zero_point).
template <typename Options>
void ReadSteps(const nb::tuple& steps, Arrays& arrays, Options& options) {
  if (!steps[0].is_none()) options.epilogue.Bias(arrays.ReadOperand("bias", steps[0]));
  if (!steps[1].is_none()) AppendActivation(steps[1], options.epilogue);
  options.quantization.a_zero_point = arrays.ReadOperand("a_zero_point", steps[2]);
  options.quantization.w_zero_point = arrays.ReadOperand("w_zero_point", steps[3]);
}

DType ResultType(DType a, DType w) {
  if (IsFloat(a) || IsFloat(w)) return DType::kF32;
  if (FitsInByte(a) && FitsInByte(w)) return DType::kI32;
  throw nb::type_error(
      absl::StrFormat("The operands are %s and %s, but an exact product needs int8 or uint8 "
                      "on both sides. Convert them to those, or to float32.",
                      DTypeName(a), DTypeName(w))
          .c_str());
}

// The same elements with an axis of extent 1 added, in front of the last `axes_after`.
template <typename AnyView>
AnyView WithAxis(const AnyView& view, int axes_after) {
  Layout layout = view.layout();
  const int axis = layout.rank++ - axes_after;
  for (auto* values : {&layout.extents, &layout.strides}) {
    std::shift_right(values->begin() + axis, values->end(), 1);
    (*values)[axis] = 1;
  }
  return {view.data(), layout};
}

TensorView ReadFactor(const char* name, nb::handle array, Arrays& arrays) {
  const TensorView view = arrays.Read(name, array);
  if (view.rank() == 0)
    Check(absl::InvalidArgumentError(absl::StrCat(name, " needs at least one axis.")));
  return view;
}

// Vectors and batches work as in numpy.matmul.
nb::object RunMatMul(const HostContext& host, nb::handle a_array, nb::handle w_array,
                     const nb::tuple& steps, std::optional<bool> quantize_activations,
                     bool fast_math, nb::object out) {
  Arrays arrays;
  TensorView a = ReadFactor("a", a_array, arrays);
  const PackedWeights* packed =
      nb::isinstance<PackedWeights>(w_array) ? nb::inst_ptr<PackedWeights>(w_array) : nullptr;
  TensorView w = packed != nullptr ? TensorView() : ReadFactor("w", w_array, arrays);
  const bool is_row = a.rank() == 1;
  const bool is_column = w.rank() == 1;
  if (is_row) a = WithAxis(a, 1);
  if (is_column) w = WithAxis(w, 0);
  const Input weights = packed != nullptr ? Input(*packed) : Input(w);

  absl::InlinedVector<int64_t, kMaxRank> shape;
  for (int back = std::max(a.rank(), w.rank()); back > 2; --back) {
    const auto extent = [&](const TensorView& view) {
      return view.rank() >= back ? view.extent(view.rank() - back) : 1;
    };
    shape.push_back(extent(a) == 1 ? extent(w) : extent(a));
  }
  if (!is_row) shape.push_back(a.rows());
  if (!is_column) shape.push_back(packed != nullptr ? packed->cols() : w.cols());

  MatMulOptions options = {.quantization = {.quantize_activations = quantize_activations},
                           .fast_math = fast_math};
  ReadSteps(steps, arrays, options);
  MutableView c = arrays.Output(out, ResultType(a.dtype(), weights.layout().dtype), shape);
  if (is_column) c = WithAxis(c, 0);
  if (is_row) c = WithAxis(c, 1);
  WithoutGil([&] { return MatMul(host.context, a, weights, c, options); });
  return out;
}

nb::list RunMatMulGroups(const HostContext& host, const nb::list& pairs, const nb::tuple& steps) {
  Arrays arrays;
  MatMulOptions options;
  ReadSteps(steps, arrays, options);
  std::deque<MatMulPlan> plans;
  std::vector<MatMulGroup> groups;
  nb::list results;
  for (const nb::handle pair : pairs) {
    const TensorView a = arrays.Read("a", pair[0]);
    if (a.rank() != 2) throw nb::value_error("Each group's a must be a matrix.");
    if (!nb::isinstance<PackedWeights>(pair[1]))
      throw nb::type_error("Each group's w must be the result of kiln.pack.");
    const auto w = nb::cast<PackedWeights>(pair[1]);
    nb::object out = nb::none();
    groups.push_back(
        {&plans.emplace_back(Check(PlanMatMul(host.context, w, options))), a,
         arrays.Output(out, ResultType(a.dtype(), w.format().dtype), {a.rows(), w.cols()})});
    results.append(out);
  }
  WithoutGil([&] { return RunGroups(groups); });
  return results;
}

void InitGeometry(ConvOptions* self, bool channels_first, std::array<int64_t, 3> strides,
                  std::array<int64_t, 3> dilations, std::array<int64_t, 3> pad_before,
                  std::array<int64_t, 3> pad_after, int64_t groups) {
  new (self) ConvOptions{channels_first ? ChannelOrder::kFirst : ChannelOrder::kLast,
                         strides,
                         dilations,
                         pad_before,
                         pad_after,
                         groups};
}

nb::object RunConv(const HostContext& host, nb::handle x, nb::handle w, ConvOptions options,
                   const nb::tuple& steps, nb::object out) {
  Arrays arrays;
  const TensorView input = arrays.Read("x", x);
  const TensorView filter = arrays.Read("w", w);
  ReadSteps(steps, arrays, options);
  const MutableView output =
      arrays.Output(out, ResultType(input.dtype(), filter.dtype()),
                    Check(ConvOutputShape(input.layout(), filter.layout(), options)));
  WithoutGil([&] { return Conv(host.context, input, filter, output, options); });
  return out;
}

// A packed float filter, whose bias comes with each call.
class ConvLayer {
 public:
  ConvLayer(const HostContext& host, nb::handle w, const ConvOptions& geometry, bool has_bias)
      : executor_(host.executor), geometry_(geometry) {
    Arrays arrays;
    const TensorView filter = arrays.Read("w", w);
    filter_ = filter.layout();
    if (has_bias) geometry_.epilogue.Bias(PerCall{0});
    plan_ = WithoutGil([&] { return PlanConv(host.context, filter, geometry_); });
  }

  // `allocate` makes an array of the shape that it is given.
  void Run(nb::handle x, nb::handle bias, const nb::callable& allocate) const {
    Arrays arrays;
    const TensorView input = arrays.Read("x", x);
    const std::vector<int64_t> shape = Check(ConvOutputShape(input.layout(), filter_, geometry_));
    nb::list extents;
    for (const int64_t extent : shape) extents.append(extent);
    nb::object out = allocate(extents);
    const MutableView output = arrays.Output(out, DType::kF32, shape);
    const TensorView operand = bias.is_none() ? TensorView() : arrays.Read("bias", bias);
    WithoutGil([&] { return plan_->Run(input, output, {operand}); });
  }

  nb::object Unpack() const {
    Arrays arrays;
    nb::object out = nb::none();
    const MutableView filter = arrays.Output(out, DType::kF32, filter_.shape());
    WithoutGil([&] { return plan_->UnpackFilter(filter); });
    return out;
  }

  int64_t bytes() const { return plan_->packed_bytes(); }

 private:
  std::shared_ptr<Executor> executor_;
  ConvOptions geometry_;
  Layout filter_;
  std::optional<ConvPlan> plan_;
};

}  // namespace

void DefineProducts(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("matmul", RunMatMul, nb::arg(), any, any, nb::arg(), any, nb::arg(), any);
  module.def("matmul_groups", RunMatMulGroups);
  nb::class_<ConvOptions>(module, "ConvGeometry").def("__init__", InitGeometry);
  module.def("conv", RunConv, nb::arg(), any, any, nb::arg(), nb::arg(), any);
  nb::class_<ConvLayer>(module, "ConvLayer")
      .def(nb::init<const HostContext&, nb::handle, const ConvOptions&, bool>())
      .def("run", &ConvLayer::Run, nb::arg(), any, nb::arg())
      .def("unpack", &ConvLayer::Unpack)
      .def_prop_ro("nbytes", &ConvLayer::bytes);
}

}  // namespace kiln::python
