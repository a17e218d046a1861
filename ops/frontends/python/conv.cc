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

using Figures = std::array<int64_t, 3>;

// The calls of each kind of convolution, by its options.
template <typename Options>
struct ConvCalls;
template <>
struct ConvCalls<ConvOptions> {
  using Plan = ConvPlan;
  static constexpr auto kOutputShape = ConvOutputShape;
  static constexpr auto kRun = Conv;
  static constexpr auto kPlan = PlanConv;
};
template <>
struct ConvCalls<ConvTransposeOptions> {
  using Plan = ConvTransposePlan;
  static constexpr auto kOutputShape = ConvTransposeOutputShape;
  static constexpr auto kRun = ConvTranspose;
  static constexpr auto kPlan = PlanConvTranspose;
};

ChannelOrder OrderOf(bool channels_first) {
  return channels_first ? ChannelOrder::kFirst : ChannelOrder::kLast;
}

void InitGeometry(ConvOptions* self, bool channels_first, Figures strides, Figures dilations,
                  Figures pad_before, Figures pad_after, int64_t groups, bool fast_math) {
  new (self)
      ConvOptions{OrderOf(channels_first), strides, dilations, pad_before, pad_after, groups};
  self->fast_math = fast_math;
}

void InitTransposeGeometry(ConvTransposeOptions* self, bool channels_first, Figures strides,
                           Figures dilations, Figures pad_before, Figures pad_after, int64_t groups,
                           Figures output_padding) {
  new (self) ConvTransposeOptions{
      OrderOf(channels_first), strides, dilations, pad_before, pad_after, output_padding, groups};
}

template <typename Options>
nb::object RunConv(const HostContext& host, nb::handle a, nb::handle w, Options options,
                   const nb::tuple& given, nb::object out) {
  using Calls = ConvCalls<Options>;
  Arrays arrays;
  const TensorView input = arrays.Read("a", a);
  const TensorView filter = arrays.Read("w", w);
  const bool is_exact = IsExactProduct(input.dtype(), filter.dtype());
  const Steps steps = ReadSteps(given, arrays);
  steps.AddTo(is_exact, options.epilogue, options.quantization);
  const std::vector<int64_t> shape =
      Check(Calls::kOutputShape(input.layout(), filter.layout(), options));
  const MutableView output = arrays.Output(out, steps.ResultType(is_exact), shape);
  arrays.Write([&] { return Calls::kRun(host.context, input, filter, output, options, {}); });
  return out;
}

// A packed filter with its steps. With `per_call_bias`, each run also adds a bias.
template <typename Options>
class ConvLayer {
 public:
  using Calls = ConvCalls<Options>;

  ConvLayer(const HostContext& host, nb::handle w, Options options, const nb::tuple& given,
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
    plan_ = WithoutGil([&] { return Calls::kPlan(host.context, filter, options); });
  }

  // Unless it is None, `allocate` makes `out` from a shape.
  nb::object Run(nb::handle x, nb::handle bias, nb::object out, nb::handle allocate) const {
    Arrays arrays;
    const TensorView input = arrays.Read("a", x);
    const bool is_exact = IsExactProduct(input.dtype(), filter_.dtype);
    if (is_exact) Check(exact_status_);
    const std::vector<int64_t> shape =
        Check(Calls::kOutputShape(input.layout(), filter_, geometry_));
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
  Options geometry_;
  Layout filter_;
  // For images that give exact integer sums.
  DType exact_result_;
  absl::Status exact_status_;
  std::optional<typename Calls::Plan> plan_;
};

template <typename Options>
void DefineConvCalls(nb::module_& module, const char* function, const char* layer) {
  using Layer = ConvLayer<Options>;
  const auto any = nb::arg().none();
  module.def(function, RunConv<Options>, nb::arg(), any, any, nb::arg(), nb::arg(), any);
  nb::class_<Layer>(module, layer)
      .def(nb::init<const HostContext&, nb::handle, Options, const nb::tuple&, bool>(), nb::arg(),
           any, nb::arg(), nb::arg(), nb::arg())
      .def("run", &Layer::Run, any, any, any, any)
      .def("unpack", &Layer::Unpack)
      .def_prop_ro("nbytes", &Layer::bytes);
}

}  // namespace

void DefineConv(nb::module_& module) {
  nb::class_<ConvOptions>(module, "ConvGeometry")
      .def("__init__", InitGeometry, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(),
           nb::arg(), nb::arg("fast_math") = false);
  nb::class_<ConvTransposeOptions>(module, "ConvTransposeGeometry")
      .def("__init__", InitTransposeGeometry);
  module.def(
      "rank_of",
      [](const char* name, nb::handle array) { return Arrays().Read(name, array).rank(); },
      nb::arg(), nb::arg().none());
  DefineConvCalls<ConvOptions>(module, "conv", "ConvLayer");
  DefineConvCalls<ConvTransposeOptions>(module, "conv_transpose", "ConvTransposeLayer");
}

}  // namespace kiln::python
