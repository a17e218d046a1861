#include "kiln/storage/image/staged_image.h"

#include <algorithm>
#include <ranges>

#include "kiln/core/platform/cpu.h"

namespace kiln {
namespace {

using Geometry = ImagePatches::Geometry;

constexpr int64_t kMaxPatchPixels = 8192;
// The most that one patch may span, over all the channels of a group. It bounds the scratch.
constexpr int64_t kMaxPatchValues = int64_t{1} << 19;
// Enough channels to repay the cost of starting a segment, and few enough for a transposing packer
// to read at once.
constexpr int64_t kMaxPanelChannels = 64;

int64_t PixelCount(const Geometry& g) {
  return g.groups * g.images * g.windows[0].input * g.windows[1].input * g.windows[2].input;
}

// From a patch's first pixel to its last, in the order that they are copied.
int64_t PatchPixels(const Geometry& g) {
  int64_t last = 0;
  for (const Window& window : g.windows)
    last = last * window.input + (window.taps - 1) * window.dilation;
  return last + 1;
}

PanelFormat FormatOfCopy(const Geometry& g) {
  const int64_t even = CeilDiv(g.channels, CeilDiv(g.channels, kMaxPanelChannels));
  return {.dtype = DType::kF32, .width = static_cast<int>(std::min(g.channels, RoundUp(even, 8)))};
}

StagedImage::Size SizeOfCopy(const Geometry& g, const PanelFormat& format) {
  // Neighbouring bands share a patch's worth, so a band is several times that.
  const int64_t pixels =
      std::min(PixelCount(g),
               3 * PatchPixels(g) + std::min<int64_t>(1024, kMaxPatchValues / 4 / g.channels));
  // An odd number of cache lines, so that the panels fall in different sets.
  const int64_t lines = CeilDiv(pixels * format.width * BytesOf(format.dtype), kCacheLineBytes) | 1;
  return {pixels, lines * kCacheLineBytes, CeilDiv(g.channels, format.width)};
}

}  // namespace

bool StagedImage::Suits(const Geometry& image) {
  // These bounds keep every offset, padding included, within 64 bits.
  auto pixels = static_cast<double>(image.images);
  double taps = 1;
  for (const Window& window : image.windows) {
    if ((window.taps - 1) * window.dilation > kMaxPatchPixels) return false;
    pixels *= static_cast<double>(window.input);
    taps *= static_cast<double>(window.taps);
  }
  pixels *= static_cast<double>(image.groups);
  if (pixels == 0 || pixels >= 0x1p32 || image.channels == 0) return false;
  const int64_t patch = PatchPixels(image);
  // Each band of some hundreds of lines copies a patch's worth again.
  if (static_cast<double>(patch) > 512 * taps) return false;
  return patch <= std::min(kMaxPatchPixels, kMaxPatchValues / image.channels);
}

StagedImage::StagedImage(const Geometry& image)
    : image_(image),
      format_(FormatOfCopy(image)),
      size_(SizeOfCopy(image, format_)),
      patches_(GeometryOfCopy()) {}

// Each group's images follow those of the last.
Geometry StagedImage::GeometryOfCopy() const {
  Geometry g = {.dtype = format_.dtype,
                .windows = image_.windows,
                .images = image_.groups * image_.images,
                .image_stride = format_.width,
                .channels = image_.channels,
                .channel_stride = 1,
                .padding = image_.padding};
  if (size_.panels > 1) g.panels = {format_.width, size_.panel_bytes};
  for (Window& window : g.windows | std::views::reverse) {
    window.element_stride = g.image_stride;
    g.image_stride *= window.input;
  }
  return g;
}

Range StagedImage::PixelsUnder(Range lines) const {
  const Range starts = patches_.StartsOf(lines);
  const int64_t count = PixelCount(image_);
  return {std::clamp<int64_t>(starts.begin / PixelBytes(), 0, count),
          std::clamp<int64_t>(starts.end / PixelBytes() + PatchPixels(image_), 0, count)};
}

StagedImage::Band StagedImage::Copy(Range lines, std::byte* copy, const Packer& packer) const {
  Range band = PixelsUnder(lines);
  while (band.size() > size_.pixels) {
    lines.end =
        lines.begin + std::max<int64_t>(1, lines.size() * size_.pixels / band.size() * 7 / 8);
    band = PixelsUnder(lines);
  }
  const auto& [z, y, x] = image_.windows;
  int64_t even_pixels = x.input;  // This many in a row are evenly spaced.
  if (y.element_stride == x.input * x.element_stride) even_pixels *= y.input;
  const PanelTarget target = {copy, size_.panel_bytes};
  for (int64_t pixel = band.begin, end = 0; pixel < band.end; pixel = end) {
    end = std::min(band.end, RoundUp(pixel + 1, even_pixels));
    const int64_t row = pixel / x.input;
    const int64_t plane = row / y.input;
    const int64_t image = plane / z.input;
    const int64_t channel = image / image_.images * image_.channels;
    const int64_t origin = image % image_.images * image_.image_stride +
                           plane % z.input * z.element_stride + row % y.input * y.element_stride +
                           pixel % x.input * x.element_stride + channel * image_.channel_stride;
    packer.PackBlock({image_.dtype, OrNowhere(image_.data), origin, image_.channels, end - pixel,
                      image_.channel_stride, x.element_stride},
                     format_, target.From(format_, 0, pixel - band.begin));
  }
  return {lines, band.begin * PixelBytes()};
}

}  // namespace kiln
