#include "kiln/ops/conv/conv_shape.h"

#include <algorithm>
#include <cmath>

#include "absl/strings/str_format.h"
#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"

namespace kiln {
namespace {

// Keeps every product of a window's figures with an extent or a stride far from overflow.
constexpr int64_t kMaxWindowFigure = int64_t{1} << 20;

template <typename... Args>
absl::Status Invalid(const absl::FormatSpec<Args...>& format, const Args&... args) {
  return absl::InvalidArgumentError("Conv: " + StringPrintf(format, args...));
}

absl::Status CheckTensor(const char* name, const Layout& layout) {
  if (const absl::Status status = layout.Validate(); !status.ok())
    return Invalid("the %s: %s", name, status.message());
  if (layout.rank < 3 || layout.rank > 5) {
    return Invalid("the %s is %s, but needs two axes and one to three spatial ones.", name,
                   layout.ToString());
  }
  if (IsSubByte(layout.dtype))
    return Invalid("the %s is %s. Relayout it to a type of whole bytes.", name, layout.ToString());
  return absl::OkStatus();
}

ImagePatches::Geometry Unwindowed(const TensorView& view, const ConvAxes& axes) {
  ImagePatches::Geometry g = {.dtype = view.dtype(),
                              .data = view.data(),
                              .images = view.extent(0),
                              .image_stride = view.stride(0),
                              .channels = view.extent(axes.channel),
                              .channel_stride = view.stride(axes.channel)};
  for (int i = 0; i < axes.spatial_count; ++i) {
    g.windows[3 - axes.spatial_count + i] = {.input = view.extent(axes.first_spatial + i),
                                             .element_stride = view.stride(axes.first_spatial + i)};
  }
  return g;
}

}  // namespace

absl::Status CheckFilter(const Layout& filter, const ConvOptions& options) {
  KILN_RETURN_IF_ERROR(CheckTensor("filter", filter));
  if (options.groups < 1 || filter.extents[0] % options.groups != 0) {
    return Invalid("groups is %d, but must be positive and divide the filter's %d output channels.",
                   options.groups, filter.extents[0]);
  }
  // A plan packs each group, even of an empty filter.
  if (options.groups > kMaxWindowFigure)
    return Invalid("groups is %d, and may not pass %d.", options.groups, kMaxWindowFigure);
  const ConvAxes axes(filter.rank, options.order);
  for (int i = 0; i < axes.spatial_count; ++i) {
    const int64_t taps = filter.extents[axes.first_spatial + i];
    const auto figures = {taps, options.strides[i], options.dilations[i], options.pad_before[i],
                          options.pad_after[i]};
    if (std::min({taps, options.strides[i], options.dilations[i]}) < 1 || std::min(figures) < 0 ||
        std::max(figures) > kMaxWindowFigure) {
      return Invalid(
          "spatial axis %d has %d taps, stride %d, dilation %d and padding %d and %d. Padding may "
          "be zero, the others must be positive, and none may pass %d.",
          i, taps, options.strides[i], options.dilations[i], options.pad_before[i],
          options.pad_after[i], kMaxWindowFigure);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<ImagePatches::Geometry> PatchesOfImage(const TensorView& input, const Layout& filter,
                                                      const ConvOptions& options) {
  KILN_RETURN_IF_ERROR(CheckTensor("input", input.layout()));
  KILN_RETURN_IF_ERROR(CheckFilter(filter, options));
  const ConvAxes axes(filter.rank, options.order);
  const int64_t channels = filter.extents[axes.channel];
  if (input.rank() != filter.rank || input.extent(axes.channel) % options.groups != 0 ||
      input.extent(axes.channel) / options.groups != channels) {
    return Invalid(
        "the input is %s, but the filter, %s, needs %d axes, and %d channels on axis %d%s. "
        "Is the channel order right?",
        input.layout().ToString(), filter.ToString(), filter.rank, channels, axes.channel,
        options.groups > 1 ? StringPrintf(" for each of %d groups", options.groups) : "");
  }
  ImagePatches::Geometry g = Unwindowed(input, axes);
  g.groups = options.groups;
  g.channels = channels;
  for (int i = 0; i < axes.spatial_count; ++i) {
    Window& window = g.windows[3 - axes.spatial_count + i];
    window.taps = filter.extents[axes.first_spatial + i];
    window.stride = options.strides[i];
    window.dilation = options.dilations[i];
    window.pad_before = options.pad_before[i];
    const int64_t margin = window.pad_before + options.pad_after[i];
    const int64_t reach = (window.taps - 1) * window.dilation + 1;
    // In floating point, so that the test cannot itself overflow.
    const double farthest = (static_cast<double>(window.input) +
                             static_cast<double>(margin + window.stride + window.dilation)) *
                            std::max(1.0, std::abs(static_cast<double>(window.element_stride)));
    if (farthest > 0x1p58)
      return Invalid("with its padding, spatial axis %d of %s overflows 64-bit offsets.", i,
                     input.layout().ToString());
    if (reach > window.input + margin) {
      return Invalid(
          "on spatial axis %d the filter reaches over %d elements, but the padded input has only "
          "%d. Pad more, or use a larger input.",
          i, reach, window.input + margin);
    }
    window.output = (window.input + margin - reach) / window.stride + 1;
  }
  return g;
}

ImagePatches::Geometry PatchesOfFilter(const TensorView& filter, ChannelOrder order) {
  ImagePatches::Geometry g = Unwindowed(filter, ConvAxes(filter.rank(), order));
  for (Window& window : g.windows) window.taps = window.input;
  return g;
}

Layout OutputShape(const ImagePatches::Geometry& patches, const Layout& filter,
                   ChannelOrder order) {
  const ConvAxes axes(filter.rank, order);
  Layout shape = {.rank = filter.rank, .extents = {patches.images}};
  shape.extents[axes.channel] = filter.extents[0];
  for (int i = 0; i < axes.spatial_count; ++i)
    shape.extents[axes.first_spatial + i] = patches.windows[3 - axes.spatial_count + i].output;
  return shape;
}

absl::StatusOr<std::vector<int64_t>> ConvOutputShape(const Layout& input, const Layout& filter,
                                                     const ConvOptions& options) {
  KILN_ASSIGN_OR_RETURN(const ImagePatches::Geometry patches,
                        PatchesOfImage({nullptr, input}, filter, options));
  const Layout shape = OutputShape(patches, filter, options.order);
  return std::vector<int64_t>(shape.shape().begin(), shape.shape().end());
}

}  // namespace kiln
