#ifndef KILN_OPS_CONV_PARTS_IMAGE_BATCH_H_
#define KILN_OPS_CONV_PARTS_IMAGE_BATCH_H_

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/core/base/arithmetic.h"
#include "kiln/ops/conv/conv_shape.h"
#include "kiln/storage/packed/packer.h"

namespace kiln {

// Some pixels of a batch of images: a range of the images, and of each of three spatial axes.
using PixelBox = std::array<Range, 4>;

// A batch of images, seen with three spatial axes. Those that it lacks come first.
struct ImageBatch {
  ImageBatch(const TensorView& view, const ConvAxes& axes);

  // Whether kernels can load a pixel's channels as they lie.
  bool IsReadInPlace() const { return dtype == DType::kF32 && channel_stride == 1; }
  // Those of the positions along an axis that are in the batch.
  Range Clipped(int axis, Range positions) const {
    return {std::clamp<int64_t>(positions.begin, 0, extents[axis]),
            std::clamp<int64_t>(positions.end, 0, extents[axis])};
  }
  const std::byte* At(const std::array<int64_t, 4>& pixel, int64_t channel) const;
  // Copies the box's pixels, in order and as f32, to panels of `width` channels.
  void Copy(const PixelBox& box, Range channels, int width, PanelTarget target,
            const Packer& packer) const;

  DType dtype;
  const std::byte* data;
  std::array<int64_t, 4> extents = {1, 1, 1, 1};  // As in a PixelBox.
  std::array<int64_t, 4> strides = {};
  int64_t channel_stride;
};

}  // namespace kiln

#endif  // KILN_OPS_CONV_PARTS_IMAGE_BATCH_H_
