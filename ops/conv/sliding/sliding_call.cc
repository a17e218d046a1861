#include "kiln/ops/conv/sliding/sliding_call.h"

#include <algorithm>
#include <utility>

#include "kiln/core/base/status_macros.h"

namespace kiln {
namespace {

// Kernels slide along the last axis, so an axis along which nothing happens goes first.
void MoveTrivialAxesFirst(SlidingCall& call) {
  std::array<Window, 3>& windows = call.image.windows;
  for (int axis = 1; axis < 3; ++axis) {
    if (windows[axis].output > 1 || windows[axis].taps > 1) continue;
    std::rotate(windows.begin(), windows.begin() + axis, windows.begin() + axis + 1);
    for (int i = 0; i < call.epilogue.matrix_count; ++i) {
      std::array<int64_t, 3>& bytes = call.matrices[i].pixel_bytes;
      std::rotate(bytes.begin(), bytes.begin() + axis, bytes.begin() + axis + 1);
    }
  }
}

// Where the filter has one tap and takes every pixel, evenly spaced rows are as good as one.
void JoinPointwiseAxes(SlidingCall& call) {
  const auto is_pointwise = [](const Window& w) {
    return w.taps == 1 && w.stride == 1 && w.output == w.input;
  };
  Window& x = call.image.windows[2];
  for (int axis = 1; axis >= 0 && is_pointwise(x); --axis) {
    Window& outer = call.image.windows[axis];
    if (!is_pointwise(outer) || outer.element_stride != x.input * x.element_stride) return;
    for (int i = 0; i < call.epilogue.matrix_count; ++i) {
      const std::array<int64_t, 3>& bytes = call.matrices[i].pixel_bytes;
      if (bytes[axis] != x.output * bytes[2]) return;
    }
    x.input = x.output *= std::exchange(outer, {}).output;
  }
}

}  // namespace

absl::Status SlidingCall::Adopt(GemmCall& product, const ConvAxes& axes,
                                const Quantization& quantization,
                                absl::Span<const TensorView> operands) {
  // Finishing merges the axes, so their strides are noted first.
  for (int i = 0; i < product.epilogue.matrix_count; ++i) {
    const auto bytes = [&](int axis) {
      return product.axis(axis).strides[GemmCall::kFirstMatrix + i];
    };
    matrices[i] = {nullptr, product.epilogue.matrices[i].dtype, bytes(0), {}, bytes(axes.channel)};
    for (int axis = 0; axis < axes.spatial_count; ++axis)
      matrices[i].pixel_bytes[3 - axes.spatial_count + axis] = bytes(axes.first_spatial + axis);
  }
  KILN_RETURN_IF_ERROR(product.Finish(operands));
  filter_lines = product.rhs;
  if (empty()) return absl::OkStatus();
  std::array<MatrixRef, kMaxMatrices> refs;
  GemmOperand unused;
  product.Locate(0, unused, unused, refs);
  for (int i = 0; i < product.epilogue.matrix_count; ++i)
    matrices[i].data = OrNowhere(refs[i].data);

  integer = product.kind == ProductKind::kInt8;
  image_zero_point = static_cast<float>(quantization.a_zero_point.scalar());
  if (quantization.w_zero_point.is_scalar())
    filter_zero_point = static_cast<float>(quantization.w_zero_point.scalar());

  // A product corrects its sums for the zero points, in its first steps. Sliding kernels take them
  // off the operands instead, so those steps are left out.
  epilogue.matrix_count = 1;
  for (int i = 0, first = 1; i < product.epilogue.step_count; ++i) {
    const EpilogueKey::Step& step = product.epilogue.steps[i];
    if (step.operands == 0 || product.row_col_terms[first] == GemmCall::RowColTerm::kNone) {
      epilogue.steps[epilogue.step_count++] = step;
      for (int j = 0; j < step.operands; ++j)
        matrices[epilogue.matrix_count++] = matrices[first + j];
    } else if (step.op == EpilogueOp::kSubtractProduct) {
      filter_zero_points = matrices[first + 1];
    }
    first += step.operands;
  }
  MoveTrivialAxesFirst(*this);
  JoinPointwiseAxes(*this);
  return absl::OkStatus();
}

}  // namespace kiln
