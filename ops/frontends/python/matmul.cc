#include <nanobind/stl/optional.h>

#include <algorithm>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "kiln/ops/frontends/python/boundary.h"
#include "kiln/ops/frontends/python/steps.h"

namespace kiln::python {
namespace {

// As in numpy.matmul, a vector `a` is one row and a vector `w` one column, and the result lacks
// that axis. The library wants it, in the output and in whatever broadcasts against the output.
struct ResultShape {
  template <typename AnyView>
  AnyView WithMatrixAxes(AnyView view) const {
    if (is_column) view = WithAxis(view, 0);
    return is_row ? WithAxis(view, 1) : view;
  }
  void Place(const char* name, std::optional<Operand>& operand) const;

  bool is_row = false;
  bool is_column = false;
  absl::InlinedVector<int64_t, kMaxRank> extents;
};

void ResultShape::Place(const char* name, std::optional<Operand>& operand) const {
  if (!(is_row || is_column) || !operand || !operand->is_view()) return;
  // A bias of [1, N] that serves a matrix `a` serves a vector too, and adds no axis to the result.
  Layout layout = operand->view().layout();
  while (layout.rank > std::ssize(extents) && layout.extents[0] == 1) {
    for (auto* values : {&layout.extents, &layout.strides})
      std::shift_left(values->begin(), values->end(), 1);
    --layout.rank;
  }
  const absl::Span<const int64_t> given = layout.shape();
  const auto broadcasts = [](int64_t own, int64_t wanted) { return own == 1 || own == wanted; };
  if (given.size() > extents.size() ||
      !std::equal(given.rbegin(), given.rend(), extents.rbegin(), broadcasts)) {
    Raise(PyExc_ValueError,
          absl::StrFormat("%s has the shape [%s], which does not broadcast to the result's, [%s].",
                          name, absl::StrJoin(operand->view().layout().shape(), ","),
                          absl::StrJoin(extents, ",")));
  }
  operand = WithMatrixAxes(TensorView(operand->view().data(), layout));
}

// Fills in the options, and returns the output as the library takes it.
MutableView ReadStepsAndOutput(const nb::tuple& given, DType a, DType w, const ResultShape& shape,
                               Arrays& arrays, MatMulOptions& options, nb::object& out) {
  const bool is_exact = IsExactProduct(a, w);
  Steps steps = ReadSteps(given, arrays);
  // Zero points broadcast against their own operands, so they stay as they are.
  shape.Place("scale", steps.scale);
  shape.Place("bias", steps.bias);
  steps.AddTo(is_exact, options.epilogue, options.quantization);
  return shape.WithMatrixAxes(arrays.Output(out, steps.ResultType(is_exact), shape.extents));
}

TensorView ReadFactor(const char* name, nb::handle array, Arrays& arrays,
                      const char* alternative = "") {
  const TensorView view = arrays.Read(name, array, alternative);
  if (view.rank() == 0) Raise(PyExc_ValueError, absl::StrCat(name, " needs at least one axis."));
  return view;
}

// Vectors and batches work as in numpy.matmul.
nb::object RunMatMul(const HostContext& host, nb::handle a_array, nb::handle w_array,
                     const nb::tuple& steps, std::optional<bool> quantize_activations,
                     bool fast_math, nb::object out) {
  Arrays arrays;
  TensorView a = ReadFactor("a", a_array, arrays);
  const PackedWeights* packed =
      nb::isinstance<PackedWeights>(w_array) ? nb::cast<PackedWeights*>(w_array) : nullptr;
  TensorView w =
      packed != nullptr ? TensorView() : ReadFactor("w", w_array, arrays, "PackedWeights, or ");
  ResultShape shape = {.is_row = a.rank() == 1, .is_column = w.rank() == 1};
  if (shape.is_row) a = WithAxis(a, 1);
  if (shape.is_column) w = WithAxis(w, 0);
  const Input weights = packed != nullptr ? Input(*packed) : Input(w);

  for (int back = std::max(a.rank(), w.rank()); back > 2; --back) {
    const auto extent = [&](const TensorView& view) {
      return view.rank() >= back ? view.extent(view.rank() - back) : 1;
    };
    shape.extents.push_back(extent(a) == 1 ? extent(w) : extent(a));
  }
  if (!shape.is_row) shape.extents.push_back(a.rows());
  if (!shape.is_column) shape.extents.push_back(packed != nullptr ? packed->n() : w.cols());

  MatMulOptions options = {.quantization = {.quantize_activations = quantize_activations},
                           .fast_math = fast_math};
  const MutableView c =
      ReadStepsAndOutput(steps, a.dtype(), weights.layout().dtype, shape, arrays, options, out);
  arrays.Write([&] { return MatMul(host.context, a, weights, c, options); });
  return out;
}

// Each entry is (a, w, steps, out).
nb::list RunMatMulGroups(const HostContext& host, const nb::list& entries) {
  Arrays arrays;
  std::deque<MatMulPlan> plans;
  std::vector<MatMulGroup> groups;
  nb::list results;
  for (const nb::handle entry : entries) {
    const std::string name = absl::StrCat("The a of groups[", groups.size(), "]");
    const TensorView a = arrays.Read(name.c_str(), entry[0]);
    if (a.rank() != 1 && a.rank() != 2)
      Raise(PyExc_ValueError, name + " must be a matrix or a vector.");
    const auto w = nb::cast<PackedWeights>(entry[1]);
    ResultShape shape = {.is_row = a.rank() == 1, .extents = {w.n()}};
    if (!shape.is_row) shape.extents = {a.rows(), w.n()};
    MatMulOptions options;
    nb::object out = entry[3];
    const MutableView c = ReadStepsAndOutput(nb::cast<nb::tuple>(entry[2]), a.dtype(),
                                             Input(w).layout().dtype, shape, arrays, options, out);
    groups.push_back({&plans.emplace_back(Check(PlanMatMul(host.context, w, options))),
                      shape.WithMatrixAxes(a), c});
    results.append(out);
  }
  arrays.Write([&] { return MatMulGroups(groups); });
  return results;
}

// `a` may also be [tokens, R, K], as the result of another such call is.
nb::object RunMatMulExperts(const HostContext& host, nb::handle a_array, const nb::list& weights,
                            nb::handle ids_array, bool quantize_activations, bool fast_math,
                            nb::object out) {
  Arrays arrays;
  TensorView a = arrays.Read("a", a_array);
  const TensorView ids = arrays.Read("ids", ids_array);
  if (ids.rank() != 2) Raise(PyExc_ValueError, "ids must be [tokens, slots].");
  if (a.rank() == 3) {
    const int64_t rows = a.extent(1);
    const int64_t stride = a.stride(rows == 1 ? 0 : 1);
    if (a.extent(0) != ids.rows() || (ids.rows() > 1 && a.stride(0) != rows * stride)) {
      Raise(PyExc_ValueError,
            absl::StrFormat("a is %s, but must have the %d tokens of ids, and evenly spaced rows.",
                            a.layout().ToString(), ids.rows()));
    }
    a = {a.data(),
         Layout::Strided(a.dtype(), {ids.rows() * rows, a.extent(2)}, {stride, a.stride(2)})};
  }
  std::vector<const PackedWeights*> experts;
  for (const nb::handle expert : weights) experts.push_back(nb::cast<PackedWeights*>(expert));
  const MutableView c = arrays.Output(out, DType::kF32, {ids.rows(), ids.cols(), experts[0]->n()});
  arrays.Write([&] {
    return MatMulExperts(host.context, a, experts, ids, c, {quantize_activations, fast_math});
  });
  return out;
}

}  // namespace

void DefineMatMul(nb::module_& module) {
  const auto any = nb::arg().none();
  module.def("matmul", RunMatMul, nb::arg(), any, any, nb::arg(), any, nb::arg(), any);
  module.def("matmul_groups", RunMatMulGroups);
  const auto one = nb::arg();
  module.def("matmul_experts", RunMatMulExperts, one, any, one, one, one, one, any);
}

}  // namespace kiln::python
