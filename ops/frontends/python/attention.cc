#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "kiln/ops/attention/float_rows.h"
#include "kiln/ops/frontends/python/boundary.h"

namespace kiln::python {
namespace {

// Q's shape, with the batch axes of all three broadcast and V's depth last. If they do not agree,
// Attention says so.
std::vector<int64_t> AttentionShape(const AttentionInputs& inputs, WeightType v_type) {
  const int rank = std::max({inputs.q.rank(), inputs.k.rank(), inputs.v.rank(), 2});
  std::vector<int64_t> shape(rank, 1);
  std::ranges::copy_backward(inputs.q.layout().shape(), shape.end());
  for (const TensorView* other : {&inputs.k, &inputs.v}) {
    for (int axis = 4; axis <= other->rank(); ++axis) {
      if (shape[rank - axis] == 1) shape[rank - axis] = other->extent(other->rank() - axis);
    }
  }
  shape.back() = inputs.v.rank() > 0 ? inputs.v.layout().shape().back() : 0;
  if (const int bytes = CacheBlockBytes(v_type); bytes > 0)
    shape.back() = shape.back() / bytes * kCacheBlockDepth;
  return shape;
}

void InitAttentionOptions(AttentionOptions* self, std::optional<float> scale, bool causal,
                          int64_t window, float soft_cap, const std::string& k_type,
                          const std::string& v_type) {
  new (self) AttentionOptions{.scale = scale,
                              .causal = causal,
                              .window = window,
                              .soft_cap = soft_cap,
                              .k_type = Check(ParseWeightType(k_type)),
                              .v_type = Check(ParseWeightType(v_type))};
}

// NumPy has no bf16 of its own, so `allocate_bf16` makes such an output from a shape.
nb::object RunAttention(const HostContext& host, nb::handle q, nb::handle k, nb::handle v,
                        nb::handle mask, nb::handle key_rows, nb::handle alibi_slopes,
                        nb::handle sinks, AttentionOptions options, nb::object out,
                        nb::handle allocate_bf16) {
  Arrays arrays;
  AttentionInputs inputs = {arrays.Read("q", q), arrays.Read("k", k), arrays.Read("v", v)};
  // To Kiln, a view without axes is one that is absent.
  const auto with_an_axis = [](const TensorView& view) {
    return view.rank() == 0 ? WithAxis(view, 0) : view;
  };
  if (!mask.is_none()) inputs.mask = with_an_axis(arrays.ReadMask("mask", mask));
  if (!key_rows.is_none()) inputs.key_rows = arrays.Read("key_rows", key_rows);
  if (!alibi_slopes.is_none())
    options.alibi_slopes = with_an_axis(arrays.Read("alibi_slopes", alibi_slopes));
  if (!sinks.is_none()) options.sinks = with_an_axis(arrays.Read("sinks", sinks));
  const std::vector<int64_t> shape = AttentionShape(inputs, options.v_type);
  if (out.is_none() && inputs.q.dtype() == DType::kBF16)
    out = CallPython(allocate_bf16, {ListOf(shape)});
  const MutableView output = arrays.Output(out, inputs.q.dtype(), shape);
  arrays.Write([&] { return Attention(host.context, inputs, output, options); });
  return out;
}

}  // namespace

void DefineAttention(nb::module_& module) {
  const auto any = nb::arg().none();
  const auto one = nb::arg();
  nb::class_<AttentionOptions>(module, "AttentionOptions")
      .def("__init__", InitAttentionOptions, any, one, one, one, one, one);
  module.def("attention", RunAttention, one, any, any, any, any, any, any, any, one, any, one);
}

}  // namespace kiln::python
