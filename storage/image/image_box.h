#ifndef KILN_STORAGE_IMAGE_IMAGE_BOX_H_
#define KILN_STORAGE_IMAGE_IMAGE_BOX_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/storage/image/image_patches.h"
#include "kiln/storage/packed/packer.h"

namespace kiln {

// Where the pixels of one image lie, with their channels adjacent. Along each axis, output o meets
// tap t at position o * stride + t * tap_steps. Padding has addresses, but no memory.
struct PixelMap {
  // Of an image whose channels are adjacent, from this channel on.
  static PixelMap InPlace(const ImagePatches::Geometry& g, int64_t image, int64_t channel);

  const std::byte* data;
  int64_t origin_bytes;  // From `data` to position (0, 0, 0).
  std::array<int64_t, 3> position_bytes;
  std::array<int64_t, 3> tap_steps;
};

// A copy, as f32, of the pixels that a box of outputs reads, for an image whose channels lie apart.
// It has a panel for each few channels, and in each the pixels in the order (z, y, x).
//
// An axis usually has all positions from the first tap of the box's first output to the last tap of
// its last. If a large dilation would leave most of those unread, it has a stretch for each tap. So
// the size follows from the box and the filter's taps, whatever the image and the dilation.
class ImageBox {
 public:
  using Extents = std::array<int64_t, 3>;

  ImageBox() = default;
  // For boxes of up to `outputs`, and panels of `width` channels.
  ImageBox(const ImagePatches::Geometry& g, const Extents& outputs, int64_t width);

  bool has_stretch_for_each_tap(int axis) const { return stretches_[axis] != 0; }
  // In floating point, since a box that is only being considered can be of any size.
  double pixels() const;
  int64_t pixel_bytes() const { return width_ * int64_t{sizeof(float)}; }
  int64_t panel_bytes() const;

  // Returns the map of the first panel.
  PixelMap Copy(const ImagePatches::Geometry& g, int64_t image, const std::array<Range, 3>& outputs,
                Range channels, std::byte* copy, const Packer& packer) const;

 private:
  Extents extents_ = {};
  Extents stretches_ = {};  // The length of each tap's. Zero if the taps share one.
  int64_t width_ = 0;
};

}  // namespace kiln

#endif  // KILN_STORAGE_IMAGE_IMAGE_BOX_H_
