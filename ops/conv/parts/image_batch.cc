#include "kiln/ops/conv/parts/image_batch.h"

namespace kiln {

ImageBatch::ImageBatch(const TensorView& view, const ConvAxes& axes)
    : dtype(view.dtype()),
      data(OrNowhere(view.data())),
      channel_stride(view.extent(axes.channel) > 1 ? view.stride(axes.channel) : 1) {
  extents[0] = view.extent(0);
  strides[0] = view.stride(0);
  for (int i = 0; i < axes.spatial_count; ++i) {
    extents[4 - axes.spatial_count + i] = view.extent(axes.first_spatial + i);
    strides[4 - axes.spatial_count + i] = view.stride(axes.first_spatial + i);
  }
}

const std::byte* ImageBatch::At(const std::array<int64_t, 4>& pixel, int64_t channel) const {
  int64_t offset = channel * channel_stride;
  for (size_t i = 0; i < pixel.size(); ++i) offset += pixel[i] * strides[i];
  return data + offset * BytesOf(dtype);
}

void ImageBatch::Copy(const PixelBox& box, Range channels, int width, PanelTarget target,
                      const Packer& packer) const {
  const PanelFormat format = {.dtype = DType::kF32, .width = width};
  const auto& [images, zs, ys, xs] = box;
  if (ys.empty() || xs.empty()) return;
  const int64_t rows_at_once = strides[2] == xs.size() * strides[3] ? ys.size() : 1;
  const int64_t pixels = rows_at_once * xs.size();
  for (int64_t image = images.begin; image < images.end; ++image) {
    for (int64_t z = zs.begin; z < zs.end; ++z) {
      for (int64_t y = ys.begin; y < ys.end; y += rows_at_once) {
        packer.PackBlock({dtype, At({image, z, y, xs.begin}, channels.begin), 0, channels.size(),
                          pixels, channel_stride, strides[3]},
                         format, target);
        target = target.From(format, 0, pixels);
      }
    }
  }
}

}  // namespace kiln
