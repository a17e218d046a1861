#include "kiln/storage/input/offset_gather.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kiln/core/base/status_macros.h"
#include "kiln/core/base/string_printf.h"

namespace kiln {
namespace {

class GatherSource final : public BlockSource {
 public:
  GatherSource(const OffsetGather& tables, const TensorView& tensor)
      : tables_(tables), data_(tensor.data()), dtype_(tensor.dtype()) {}

  DType dtype() const override { return dtype_; }
  int64_t lines() const override { return std::ssize(tables_.line_offsets()); }

  absl::Status Read(Range lines, Range depth, const MutableView& block) const override {
    if (BytesOf(dtype_) == 1) Gather<1>(lines, depth, block);
    if (BytesOf(dtype_) == 2) Gather<2>(lines, depth, block);
    if (BytesOf(dtype_) == 4) Gather<4>(lines, depth, block);
    return absl::OkStatus();
  }

 private:
  template <int64_t kBytes>
  void Gather(Range lines, Range depth, const MutableView& block) const {
    const int64_t* depth_offsets = tables_.depth_offsets().data() + depth.begin;
    for (int64_t x = lines.begin; x < lines.end; ++x) {
      const int64_t line = tables_.line_offsets()[x];
      std::byte* row = block.data() + (x - lines.begin) * block.stride(0) * kBytes;
      for (int64_t k = 0; k < depth.size(); ++k)
        std::memcpy(row + k * kBytes, data_ + (line + depth_offsets[k]), kBytes);
    }
  }

  const OffsetGather& tables_;
  const std::byte* data_;
  DType dtype_;
};

// Adds an innermost axis to a table.
std::vector<int64_t> Extend(const std::vector<int64_t>& offsets, int64_t count, int64_t step) {
  std::vector<int64_t> extended;
  extended.reserve(offsets.size() * count);
  for (const int64_t offset : offsets) {
    for (int64_t i = 0; i < count; ++i) extended.push_back(offset + i * step);
  }
  return extended;
}

}  // namespace

absl::StatusOr<OffsetGather> OffsetGather::Create(const Layout& layout,
                                                  std::vector<int64_t> line_offsets,
                                                  std::vector<int64_t> depth_offsets) {
  KILN_ASSIGN_OR_RETURN(const LayoutSpan span, layout.Span());
  const int64_t bytes = BytesOf(layout.dtype);
  if (bytes == 0)
    return absl::InvalidArgumentError(StringPrintf(
        "OffsetGather: %s has no byte offsets. Relayout it to 8 bits.", layout.ToString()));
  if (!line_offsets.empty() && !depth_offsets.empty()) {
    const auto lines = std::ranges::minmax(line_offsets);
    const auto depths = std::ranges::minmax(depth_offsets);
    const auto misaligned = [&](int64_t offset) { return offset % bytes != 0; };
    int64_t low = 0;
    int64_t high = 0;
    if (__builtin_add_overflow(lines.min, depths.min, &low) ||
        __builtin_add_overflow(lines.max, depths.max, &high) || low < span.bytes.begin ||
        high >= span.last * bytes || std::ranges::any_of(line_offsets, misaligned) ||
        std::ranges::any_of(depth_offsets, misaligned)) {
      return absl::OutOfRangeError(StringPrintf(
          "OffsetGather: the offsets reach bytes %d to %d, but must be multiples of %d within %s.",
          low, high, bytes, layout.ToString()));
    }
  }
  OffsetGather gather;
  gather.layout_ = layout;
  gather.line_offsets_ = std::move(line_offsets);
  gather.depth_offsets_ = std::move(depth_offsets);
  return gather;
}

absl::StatusOr<OffsetGather> OffsetGather::Im2Col(const Layout& image, int channel_axis,
                                                  absl::Span<const SpatialAxis> spatial) {
  KILN_RETURN_IF_ERROR(image.Validate());
  const int64_t bytes = BytesOf(image.dtype);
  uint32_t seen = 0;
  const auto is_new_axis = [&](int axis) {
    return axis >= 0 && axis < image.rank &&
           (std::exchange(seen, seen | 1U << axis) >> axis & 1) == 0;
  };
  if (!is_new_axis(channel_axis) ||
      !std::ranges::all_of(spatial, is_new_axis, &SpatialAxis::axis)) {
    return absl::InvalidArgumentError(StringPrintf(
        "Im2Col: the channel and spatial axes must be distinct axes of %s.", image.ToString()));
  }
  std::vector<int64_t> lines = {0};
  std::vector<int64_t> depths =
      Extend({0}, image.extents[channel_axis], image.strides[channel_axis] * bytes);
  for (const auto& [axis, taps, stride, dilation] : spatial) {
    const int64_t extent = image.extents[axis];
    if (std::min({taps, stride, dilation, extent}) < 1 || taps - 1 > (extent - 1) / dilation) {
      return absl::InvalidArgumentError(
          StringPrintf("Im2Col: %d taps with stride %d and dilation %d do not fit axis %d of %s.",
                       taps, stride, dilation, axis, image.ToString()));
    }
    lines = Extend(lines, (extent - 1 - (taps - 1) * dilation) / stride + 1,
                   std::min(stride, extent) * image.strides[axis] * bytes);
    depths = Extend(depths, taps, std::min(dilation, extent) * image.strides[axis] * bytes);
  }
  return Create(image, std::move(lines), std::move(depths));
}

absl::StatusOr<std::unique_ptr<PanelSource>> OffsetGather::Bind(const TensorView& tensor,
                                                                int64_t depth) const {
  if (tensor.layout() != layout_ || depth != std::ssize(depth_offsets_) ||
      tensor.data() == nullptr) {
    return absl::InvalidArgumentError(StringPrintf(
        "OffsetGather: the tables are for %s and depth %d, but got %s at %p and depth %d.",
        layout_.ToString(), depth_offsets_.size(), tensor.layout().ToString(), tensor.data(),
        depth));
  }
  return std::make_unique<GatherSource>(*this, tensor);
}

}  // namespace kiln
