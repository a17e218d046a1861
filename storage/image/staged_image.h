#ifndef KILN_STORAGE_IMAGE_STAGED_IMAGE_H_
#define KILN_STORAGE_IMAGE_STAGED_IMAGE_H_

#include <cstdint>

#include "kiln/storage/image/image_patches.h"
#include "kiln/storage/packed/packer.h"

namespace kiln {

// Microkernels read an image in place only if a pixel's channels are adjacent, and are f32.
// Otherwise they read an f32 copy of the band of pixels at hand, in panels of channels:
//
//     | pixel 0: c0 .. c15 | pixel 1: c0 .. c15 | ...  | pixel 0: c16 .. c31 | ...
//
// That copies a pixel about once, where packing the patches copies it once for each tap.
class StagedImage {
 public:
  // The lines that a copy serves, and the offset in patches() of its first byte.
  struct Band {
    Range lines;
    int64_t first_byte = 0;
  };

  struct Size {
    int64_t pixels = 0;  // The most that a band has.
    int64_t panel_bytes = 0;
    int64_t panels = 0;

    friend bool operator==(const Size&, const Size&) = default;
  };

  // False if the image is empty, or one patch spans too many pixels to be worth copying.
  static bool Suits(const ImagePatches::Geometry& image);

  explicit StagedImage(const ImagePatches::Geometry& image);

  // As if all the pixels had been copied. Only their offsets mean anything.
  const ImagePatches& patches() const { return patches_; }
  const Size& size() const { return size_; }

  // Copies the pixels that the first few of `lines` read: as many lines as fit, and at least one.
  Band Copy(Range lines, std::byte* copy, const Packer& packer) const;

 private:
  int64_t PixelBytes() const { return int64_t{format_.width} * BytesOf(format_.dtype); }
  ImagePatches::Geometry GeometryOfCopy() const;
  Range PixelsUnder(Range lines) const;

  ImagePatches::Geometry image_;
  PanelFormat format_;
  Size size_;
  ImagePatches patches_;
};

}  // namespace kiln

#endif  // KILN_STORAGE_IMAGE_STAGED_IMAGE_H_
