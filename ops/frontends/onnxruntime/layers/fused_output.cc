#include "kiln/ops/frontends/onnxruntime/layers/fused_output.h"

#include <algorithm>

#include "kiln/ops/frontends/onnxruntime/errors.h"

namespace kiln::ort {
namespace {

using OperandViews = absl::InlinedVector<TensorView, 4>;

// An operand may have many elements along an axis where the result has one. Fusion avoids that when
// the model's shapes show it; otherwise the result is computed again for each.
void WriteRepeatedly(const Shape& result, const MutableView& y, const OperandViews& operands,
                     FusedOutput::Writer writer) {
  const int axis = std::ranges::mismatch(result, y.layout().shape()).in1 - result.begin();
  if (axis == y.rank()) return writer(y, operands);
  for (int64_t i = 0; i < y.extent(axis); ++i) {
    OperandViews slices = operands;
    for (TensorView& slice : slices) {
      if (slice.extent(axis) > 1) slice = Check(slice.Sliced(axis, {i, i + 1}));
    }
    WriteRepeatedly(result, Check(y.Sliced(axis, {i, i + 1})), slices, writer);
  }
}

// A view has a limited rank. Neighbouring axes of rows become one if each array spans both or
// neither.
void MergeRowAxes(Array& y, Shape& result, absl::Span<Array> operands) {
  std::vector<Shape*> shapes = {&y.shape, &result};
  for (Array& operand : operands) shapes.push_back(&operand.shape);
  for (Shape* shape : shapes) *shape = Padded(*shape, y.rank());
  for (int axis = y.rank() - 2; axis > 0; --axis) {
    const auto merged = [axis](const Shape* shape) { return (*shape)[axis - 1] * (*shape)[axis]; };
    const auto can_merge = [&](const Shape* shape) {
      return merged(shape) == 1 || merged(shape) == merged(&y.shape);
    };
    if (!std::ranges::all_of(shapes, can_merge)) continue;
    for (Shape* shape : shapes) {
      (*shape)[axis - 1] = merged(shape);
      shape->erase(shape->begin() + axis);
    }
  }
}

}  // namespace

void FusedOutput::Write(Call& call, const Shape& shape, Writer writer) const {
  Shape result = reshaped ? *reshaped : shape;
  Require(ElementsIn(result) == ElementsIn(shape), "a result does not fit its Reshape");
  absl::InlinedVector<Array, 4> arrays;
  Shape whole = result;
  for (const int input : operands) {
    arrays.push_back(call.Input(input));
    whole = Broadcast(whole, arrays.back().shape);
  }
  Array y = call.Output(0, whole);
  if (y.size() == 0) return;

  OperandViews views;
  const auto is_whole = [&](const Array& operand) { return operand.size() == y.size(); };
  if (kind == ResultKind::kRows && y.size() == ElementsIn(result) &&
      std::ranges::all_of(arrays, is_whole)) {
    const int64_t cols = result.empty() ? 1 : result.back();
    const Shape matrix = {y.size() / cols, cols};
    for (const Array& operand : arrays) views.push_back(operand.Reshaped(matrix));
    return writer(y.Reshaped(matrix), views);
  }
  if (kind == ResultKind::kRows && y.rank() > kMaxRank)
    MergeRowAxes(y, result, absl::MakeSpan(arrays));
  const int rank = std::max(y.rank(), 2);
  Require(kind == ResultKind::kRows || rank == std::ssize(result),
          "an operand has more axes than the image");
  for (const Array& operand : arrays) views.push_back(operand.view(rank));
  WriteRepeatedly(Padded(result, rank), y.view(rank), views, writer);
}

TensorView RowsLike(const TensorView& matrix, const MutableView& y) {
  Layout layout = y.layout();
  layout.dtype = matrix.dtype();
  layout.extents[y.rank() - 1] = matrix.cols();
  layout.strides[y.rank() - 1] = matrix.stride(1);
  int64_t stride = matrix.stride(0);
  for (int axis = y.rank() - 2; axis >= 0; --axis) {
    layout.strides[axis] = stride;
    stride *= y.extent(axis);
  }
  return {matrix.data(), layout};
}

}  // namespace kiln::ort
