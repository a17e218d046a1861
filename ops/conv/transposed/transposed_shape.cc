#include "kiln/ops/conv/transposed/transposed_shape.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"

namespace kiln {
namespace {

// As for Conv, which runs the phases.
constexpr int64_t kMaxTransposedFigure = int64_t{1} << 20;

template <typename... Args>
absl::Status RefuseTransposed(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError(
      absl::StrCat(kConvTransposeName, ": ", StringPrintf(format, args...)));
}

absl::Status CheckTransposedTensor(const char* name, const Layout& layout) {
  if (const absl::Status status = layout.Validate(); !status.ok())
    return RefuseTransposed("the %s: %s", name, status.message());
  if (layout.rank >= 3 && layout.rank <= 5 && !IsSubByte(layout.dtype)) return absl::OkStatus();
  return RefuseTransposed(
      "the %s is %s, but needs two axes and one to three spatial ones, and a type of whole bytes.",
      name, layout.ToString());
}

absl::StatusOr<TransposedAxis> TransposedAxisOf(int i, int64_t taps,
                                                const ConvTransposeOptions& options) {
  const int64_t stride = options.strides[i];
  const int64_t dilation = options.dilations[i];
  const int64_t extra = options.output_padding[i];
  const auto figures = {taps, stride, dilation, options.pad_before[i], options.pad_after[i]};
  if (std::min({taps, stride, dilation}) < 1 || std::min(figures) < 0 ||
      std::max(figures) > kMaxTransposedFigure) {
    return RefuseTransposed(
        "spatial axis %d has %d taps, stride %d, dilation %d and padding %d and %d. Padding may be "
        "zero, the others must be positive, and none may pass %d.",
        i, taps, stride, dilation, options.pad_before[i], options.pad_after[i],
        kMaxTransposedFigure);
  }
  if (extra < 0 || extra >= std::max(stride, dilation)) {
    return RefuseTransposed(
        "spatial axis %d has output padding %d, which must be at least zero, and less than the "
        "stride, %d, or the dilation, %d.",
        i, extra, stride, dilation);
  }
  const int64_t reach = (taps - 1) * dilation + 1 + extra;
  if (reach > kMaxTransposedFigure) {
    return RefuseTransposed(
        "on spatial axis %d the filter and the output padding reach over %d elements, and may not "
        "pass %d.",
        i, reach, kMaxTransposedFigure);
  }
  const int64_t common = std::gcd(stride, dilation);
  return TransposedAxis{.taps = taps,
                        .stride = stride,
                        .dilation = dilation,
                        .pad_before = options.pad_before[i],
                        .outputs_of_one = reach - options.pad_before[i] - options.pad_after[i],
                        .tap_step = stride / common,
                        .input_step = dilation / common};
}

}  // namespace

int64_t TransposedAxis::FirstOutputOf(int64_t phase) const {
  return ((phase * dilation - pad_before) % stride + stride) % stride;
}

TransposedAxis::Phase TransposedAxis::PhaseAt(int64_t position) const {
  for (int64_t index = 0; index < phases(); ++index) {
    if ((position + pad_before - index * dilation) % stride != 0) continue;
    const int64_t last_tap = index + (TapsOf(index) - 1) * tap_step;
    return {index, TapsOf(index), last_tap, (position + pad_before - last_tap * dilation) / stride};
  }
  return {};
}

Range TransposedAxis::InputsUnder(Range outputs) const {
  const int64_t lowest = outputs.begin + pad_before - (taps - 1) * dilation;
  return {lowest > 0 ? CeilDiv(lowest, stride) : lowest / stride,
          (outputs.end - 1 + pad_before) / stride + 1};
}

absl::StatusOr<TransposedShape> TransposedShape::Of(const Layout& filter,
                                                    const ConvTransposeOptions& options) {
  KILN_RETURN_IF_ERROR(CheckTransposedTensor("filter", filter));
  const ConvAxes axes(filter.rank, options.order);
  const int64_t groups = options.groups;
  if (groups < 1 || groups > kMaxTransposedFigure || filter.extents[0] % groups != 0) {
    return RefuseTransposed(
        "groups is %d, but must be from 1 to %d and divide the filter's %d input channels, which "
        "are its first axis.",
        groups, kMaxTransposedFigure, filter.extents[0]);
  }
  TransposedShape shape = {
      filter, axes, {}, groups, filter.extents[0] / groups, filter.extents[axes.channel]};
  if (shape.outputs > INT64_MAX / groups)
    return RefuseTransposed("%d groups of %d output channels overflow.", groups, shape.outputs);
  int64_t phases = 1;
  for (int i = 0; i < axes.spatial_count; ++i) {
    TransposedAxis& axis = shape.spatial[shape.first_spatial() + i];
    KILN_ASSIGN_OR_RETURN(axis,
                          TransposedAxisOf(i, filter.extents[axes.first_spatial + i], options));
    phases *= axis.phases();
  }
  if (phases > kMaxTransposedFigure) {
    return RefuseTransposed("the strides cut the filter, %s, into %d parts, and the limit is %d.",
                            filter.ToString(), phases, kMaxTransposedFigure);
  }
  return shape;
}

absl::StatusOr<Layout> TransposedShape::OutputFor(const Layout& input) const {
  KILN_RETURN_IF_ERROR(CheckTransposedTensor("input", input));
  if (input.rank != filter.rank || input.extents[axes.channel] != filter.extents[0]) {
    return RefuseTransposed(
        "the input is %s, but the filter, %s, needs %d axes, and %d channels on axis %d. The "
        "filter's first axis is the input's channels. Is the channel order right?",
        input.ToString(), filter.ToString(), filter.rank, filter.extents[0], axes.channel);
  }
  Layout output = {.rank = filter.rank, .extents = {input.extents[0]}};
  output.extents[axes.channel] = groups * outputs;
  for (int i = 0; i < axes.spatial_count; ++i) {
    const TransposedAxis& axis = spatial[first_spatial() + i];
    const int64_t inputs = input.extents[axes.first_spatial + i];
    // In floating point, so that the test cannot itself overflow.
    const double farthest =
        (static_cast<double>(inputs) + std::abs(static_cast<double>(axis.outputs_of_one)) +
         static_cast<double>(2 * axis.pad_before + axis.taps * axis.dilation)) *
        std::max(static_cast<double>(axis.stride),
                 std::abs(static_cast<double>(input.strides[axes.first_spatial + i])));
    if (farthest > 0x1p57)
      return RefuseTransposed("spatial axis %d of %s overflows 64-bit offsets.", i,
                              input.ToString());
    if (inputs == 0)
      return RefuseTransposed("spatial axis %d of the input, %s, is empty.", i, input.ToString());
    if (axis.OutputsFor(inputs) < 1) {
      return RefuseTransposed(
          "on spatial axis %d, %d inputs at stride %d with %d taps at dilation %d leave %d outputs "
          "once the padding is cut off. Pad less, or use a larger input.",
          i, inputs, axis.stride, axis.taps, axis.dilation, axis.OutputsFor(inputs));
    }
    output.extents[axes.first_spatial + i] = axis.OutputsFor(inputs);
  }
  return output;
}

int64_t TransposedShape::TapsBefore(const std::array<int64_t, 3>& phase) const {
  int64_t before = 0;
  int64_t inner_taps = 1;
  for (int i = 2; i >= 0; inner_taps *= spatial[i--].taps) {
    const TransposedAxis& axis = spatial[i];
    const int64_t earlier =
        phase[i] * (axis.taps / axis.tap_step) + std::min(phase[i], axis.taps % axis.tap_step);
    before = earlier * inner_taps + axis.TapsOf(phase[i]) * before;
  }
  return before;
}

void TransposedShape::ForEachTap(const Layout& layout,
                                 absl::FunctionRef<void(int64_t, int64_t)> visit) const {
  for (int64_t tap = 0; tap < taps(); ++tap) {
    std::array<int64_t, 3> phase = {};
    int64_t offset = 0;
    int64_t place = 0;
    int64_t inner_taps = 1;
    int64_t rest = tap;
    for (int i = 2; i >= first_spatial(); rest /= spatial[i--].taps) {
      const TransposedAxis& axis = spatial[i];
      const int64_t index = rest % axis.taps;
      phase[i] = index % axis.tap_step;
      offset += index * layout.strides[AxisOf(i)];
      place += (axis.TapsOf(phase[i]) - 1 - index / axis.tap_step) * inner_taps;
      inner_taps *= axis.TapsOf(phase[i]);
    }
    visit(offset, TapsBefore(phase) + place);
  }
}

}  // namespace kiln
