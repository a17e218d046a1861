#include <nanobind/stl/array.h>

#include <array>
#include <memory>
#include <new>
#include <optional>
#include <vector>

#include "kiln/ops/frontends/python/boundary.h"
#include "kiln/ops/frontends/python/steps.h"

namespace kiln::python {
namespace {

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

nb::object RunConv(const HostContext& host, nb::handle a, nb::handle w, ConvOptions options,
                   const nb::tuple& given, nb::object out) {
  Arrays arrays;
  const TensorView input = arrays.Read("a", a);
  const TensorView filter = arrays.Read("w", w);
  const bool is_exact = IsExactProduct(input.dtype(), filter.dtype());
  const Steps steps = ReadSteps(given, arrays);
  steps.AddTo(is_exact, options.epilogue, options.quantization);
  const std::vector<int64_t> shape =
      Check(ConvOutputShape(input.layout(), filter.layout(), options));
  const MutableView output = arrays.Output(out, steps.ResultType(is_exact), shape);
  arrays.Write([&] { return Conv(host.context, input, filter, output, options); });
  return out;
}

// A packed filter with its steps. With `per_call_bias`, each run also adds a bias.
class ConvLayer {
 public:
  ConvLayer(const HostContext& host, nb::handle w, ConvOptions options, const nb::tuple& given,
            bool per_call_bias)
      : executor_(host.executor), geometry_(options) {
    Arrays arrays;
    const TensorView filter = arrays.Read("w", w);
    filter_ = filter.layout();
    const Steps steps = ReadSteps(given, arrays);
    exact_result_ = steps.ResultType(/*is_exact=*/true);
    // The images' type is not known yet. The steps for integer sums serve floats too, but refuse
    // some scales that floats take. Such a plan is for floats only.
    steps.AddTo(/*is_exact=*/true, options.epilogue, options.quantization);
    exact_status_ = options.epilogue.status();
    if (!exact_status_.ok()) {
      options.epilogue = {};
      steps.AddTo(/*is_exact=*/false, options.epilogue, options.quantization);
    }
    if (per_call_bias) options.epilogue.Bias(PerCall{0});
    plan_ = WithoutGil([&] { return PlanConv(host.context, filter, options); });
  }

  // Unless it is None, `allocate` makes `out` from a shape.
  nb::object Run(nb::handle x, nb::handle bias, nb::object out, nb::handle allocate) const {
    Arrays arrays;
    const TensorView input = arrays.Read("a", x);
    const bool is_exact = IsExactProduct(input.dtype(), filter_.dtype);
    if (is_exact) Check(exact_status_);
    const std::vector<int64_t> shape = Check(ConvOutputShape(input.layout(), filter_, geometry_));
    if (!allocate.is_none()) out = CallPython(allocate, {ListOf(shape)});
    const MutableView output = arrays.Output(out, is_exact ? exact_result_ : DType::kF32, shape);
    absl::InlinedVector<TensorView, 1> operands;
    if (!bias.is_none()) operands.push_back(arrays.Read("bias", bias));
    arrays.Write([&] { return plan_->Run(input, output, operands); });
    return out;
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
  // For images that give exact integer sums.
  DType exact_result_;
  absl::Status exact_status_;
  std::optional<ConvPlan> plan_;
};

}  // namespace

void DefineConv(nb::module_& module) {
  const auto any = nb::arg().none();
  nb::class_<ConvOptions>(module, "ConvGeometry").def("__init__", InitGeometry);
  module.def(
      "rank_of",
      [](const char* name, nb::handle array) { return Arrays().Read(name, array).rank(); },
      nb::arg(), any);
  module.def("conv", RunConv, nb::arg(), any, any, nb::arg(), nb::arg(), any);
  nb::class_<ConvLayer>(module, "ConvLayer")
      .def(nb::init<const HostContext&, nb::handle, ConvOptions, const nb::tuple&, bool>(),
           nb::arg(), any, nb::arg(), nb::arg(), nb::arg())
      .def("run", &ConvLayer::Run, any, any, any, any)
      .def("unpack", &ConvLayer::Unpack)
      .def_prop_ro("nbytes", &ConvLayer::bytes);
}

}  // namespace kiln::python
