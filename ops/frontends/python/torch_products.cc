// kiln.torch's operations on packed weights, and its attention. Each returns a new tensor.

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "kiln/ops/frontends/python/steps.h"
#include "kiln/ops/frontends/python/torch_host.h"

namespace kiln::python {
namespace {

nb::object TorchLinear(nb::handle input, const PackedWeights& weights, nb::handle bias,
                       nb::handle activation) {
  TorchCall call;
  TensorView x = call.Read("input", input);
  if (x.rank() == 0) Raise(PyExc_ValueError, "input needs at least one axis.");
  TorchShape shape = TorchShapeOf(x);
  shape.back() = weights.n();
  MutableView y = call.Allocate(input, shape);
  if (x.rank() == 1) {
    x = WithAxis(x, 1);
    y = WithAxis(y, 1);
  }
  MatMulOptions options;
  if (!bias.is_none()) {
    const TensorView values = call.Read("bias", bias);
    options.epilogue.Bias(values.rank() == 0 ? WithAxis(values, 0) : values);
  }
  if (!activation.is_none()) (options.epilogue.*ReadActivation(activation))();
  WithoutGil([&] { return MatMul(call.host().context, x, weights, y, options); });
  return call.result();
}

// `stack` holds `count` matrices side by side. The rest is as for MatMulExperts.
nb::object TorchExperts(nb::handle input, const PackedWeights& stack, int64_t count,
                        nb::handle ids) {
  TorchCall call;
  const TensorView x = call.Read("input", input);
  const TensorView routes = call.Read("ids", ids);
  if (count < 1 || stack.n() % count != 0)
    Raise(PyExc_ValueError, absl::StrFormat("%d columns are not %d experts.", stack.n(), count));
  const int64_t n = stack.n() / count;
  std::vector<PackedWeights> experts;
  std::vector<const PackedWeights*> pointers;
  experts.reserve(count);
  pointers.reserve(count);
  for (int64_t i = 0; i < count; ++i)
    pointers.push_back(&experts.emplace_back(Check(stack.Columns({i * n, (i + 1) * n}))));
  TorchShape shape = TorchShapeOf(routes);
  shape.push_back(n);
  const MutableView y = call.Allocate(input, shape);
  WithoutGil([&] { return MatMulExperts(call.host().context, x, pointers, routes, y); });
  return call.result();
}

// Writes the columns that `ids`, a contiguous vector of i32, names to the rows of `out`.
void TorchLookUp(nb::handle ids, const PackedWeights& table, nb::handle out) {
  TorchCall call;
  const TensorView view = call.Read("ids", ids);
  if (view.dtype() != DType::kI32) Raise(PyExc_TypeError, "ids must be int32.");
  const absl::Span<const std::byte> bytes = BytesOfView("ids", view);
  const absl::Span<const int32_t> columns(reinterpret_cast<const int32_t*>(bytes.data()),
                                          bytes.size() / sizeof(int32_t));
  if (std::ranges::any_of(columns, [&](int32_t id) { return id < 0 || id >= table.n(); })) {
    Raise(PyExc_IndexError,
          absl::StrFormat("index out of range: the embedding has %d rows.", table.n()));
  }
  const MutableView rows = call.Writable(out);
  WithoutGil([&] { return UnpackColumns(table, columns, rows); });
}

// The inputs are [batch, heads, tokens, depth]. The result is [batch, tokens, heads, depth], which
// is how the next layer reads it.
nb::object TorchAttention(nb::handle q, nb::handle k, nb::handle v, nb::handle mask, float scale,
                          bool causal, float soft_cap, nb::handle sinks) {
  TorchCall call;
  AttentionInputs inputs = {call.Read("query", q), call.Read("key", k), call.Read("value", v)};
  if (inputs.q.rank() != 4 || inputs.k.rank() != 4 || inputs.v.rank() != 4)
    Raise(PyExc_ValueError, "query, key and value must be [batch, heads, tokens, depth].");
  if (!mask.is_none()) inputs.mask = call.ReadMask("mask", mask);
  AttentionOptions options = {.scale = scale, .causal = causal, .soft_cap = soft_cap};
  if (!sinks.is_none()) options.sinks = call.Read("sinks", sinks);
  const int64_t batch = inputs.q.extent(0) == 1 ? inputs.k.extent(0) : inputs.q.extent(0);
  const MutableView result =
      call.Allocate(q, {batch, inputs.q.extent(2), inputs.q.extent(1), inputs.v.extent(3)});
  Layout by_head = result.layout();
  std::swap(by_head.extents[1], by_head.extents[2]);
  std::swap(by_head.strides[1], by_head.strides[2]);
  const MutableView output(result.data(), by_head);
  WithoutGil([&] { return Attention(call.host().context, inputs, output, options); });
  return call.result();
}

}  // namespace

void DefineTorchProducts(nb::module_& module) {
  const auto any = nb::arg().none();
  const auto one = nb::arg();
  module.def("torch_linear", TorchLinear, one, one, any, any);
  module.def("torch_experts", TorchExperts);
  module.def("torch_look_up", TorchLookUp);
  module.def("torch_attention", TorchAttention, one, one, one, any, one, one, one, any);
}

}  // namespace kiln::python
