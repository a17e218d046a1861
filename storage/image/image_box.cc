#include "kiln/storage/image/image_box.h"

#include <algorithm>

#include "kiln/core/platform/cpu.h"

namespace kiln {
namespace {

// A copy takes this many pixels that it does not need, if it then has whole rows.
constexpr int64_t kSparePixelsOfRow = 8;

// Positions of the image along one axis, and where the first of them goes in the copy.
struct BoxStretch {
  Range positions;
  int64_t place;
};

}  // namespace

PixelMap PixelMap::InPlace(const ImagePatches::Geometry& g, int64_t image, int64_t channel) {
  const int64_t bytes = BytesOf(g.dtype);
  PixelMap map = {OrNowhere(g.data), (image * g.image_stride + channel) * bytes};
  for (int axis = 0; axis < 3; ++axis) {
    const Window& window = g.windows[axis];
    map.position_bytes[axis] = window.element_stride * bytes;
    map.tap_steps[axis] = window.dilation;
    map.origin_bytes -= window.pad_before * map.position_bytes[axis];
  }
  return map;
}

ImageBox::ImageBox(const ImagePatches::Geometry& g, const Extents& outputs, int64_t width)
    : width_(width) {
  for (int axis = 0; axis < 3; ++axis) {
    const Window& window = g.windows[axis];
    const int64_t stretch = (outputs[axis] - 1) * window.stride + 1;
    const int64_t span = stretch + (window.taps - 1) * window.dilation;
    extents_[axis] =
        span + (axis == 2 ? kSparePixelsOfRow : 0) >= window.input ? window.input : span;
    if (stretch < extents_[axis] / (2 * window.taps)) {
      stretches_[axis] = stretch;
      extents_[axis] = stretch * window.taps;
    }
  }
}

double ImageBox::pixels() const {
  return static_cast<double>(extents_[0]) * static_cast<double>(extents_[1]) *
         static_cast<double>(extents_[2]);
}

// An odd number of cache lines, so that the panels fall in different sets.
int64_t ImageBox::panel_bytes() const {
  const int64_t bytes = extents_[0] * extents_[1] * extents_[2] * pixel_bytes();
  return (CeilDiv(bytes, kCacheLineBytes) | 1) * kCacheLineBytes;
}

PixelMap ImageBox::Copy(const ImagePatches::Geometry& g, int64_t image,
                        const std::array<Range, 3>& outputs, Range channels, std::byte* copy,
                        const Packer& packer) const {
  const auto count = [&](int axis) { return stretches_[axis] != 0 ? g.windows[axis].taps : 1; };
  const auto stretch = [&](int axis, int64_t tap) -> BoxStretch {
    const Window& window = g.windows[axis];
    const int64_t first = outputs[axis].begin * window.stride - window.pad_before;
    const int64_t last = first + (outputs[axis].size() - 1) * window.stride;
    if (stretches_[axis] != 0) {
      const int64_t shift = tap * window.dilation;
      const Range real = {std::max<int64_t>(first + shift, 0),
                          std::min(last + shift + 1, window.input)};
      return {real, tap * stretches_[axis] + real.begin - first - shift};
    }
    if (axis == 2 && extents_[axis] == window.input) return {{0, window.input}, 0};
    return {{std::max<int64_t>(first, 0),
             std::min(last + (window.taps - 1) * window.dilation + 1, window.input)},
            0};
  };

  PixelMap map = {copy, 0};
  for (int64_t axis = 2, bytes = pixel_bytes(); axis >= 0; bytes *= extents_[axis--]) {
    const Window& window = g.windows[axis];
    const BoxStretch first = stretch(static_cast<int>(axis), 0);
    map.position_bytes[axis] = bytes;
    map.tap_steps[axis] = stretches_[axis] != 0 ? stretches_[axis] : window.dilation;
    map.origin_bytes += (first.place - first.positions.begin - window.pad_before) * bytes;
  }

  const auto& [z, y, x] = g.windows;
  const PanelFormat format = {.dtype = DType::kF32, .width = static_cast<int>(width_)};
  const int64_t panel = panel_bytes();
  const bool rows_adjoin = stretches_[2] == 0 && extents_[2] == x.input &&
                           y.element_stride == x.input * x.element_stride;
  const auto copy_rows = [&](int64_t origin, std::byte* plane, BoxStretch rows) {
    const int64_t at_once = rows_adjoin ? rows.positions.size() : 1;
    for (int64_t row = 0; row < rows.positions.size(); row += at_once) {
      for (int64_t tap = 0; tap < count(2); ++tap) {
        const auto [pixels, place] = stretch(2, tap);
        if (pixels.empty()) continue;
        packer.PackBlock(
            {g.dtype, OrNowhere(g.data),
             origin + (rows.positions.begin + row) * y.element_stride +
                 pixels.begin * x.element_stride,
             channels.size(), at_once * pixels.size(), g.channel_stride, x.element_stride},
            format,
            {plane + (rows.place + row) * map.position_bytes[1] + place * pixel_bytes(), panel});
      }
    }
  };
  const int64_t origin = image * g.image_stride + channels.begin * g.channel_stride;
  for (int64_t z_tap = 0; z_tap < count(0); ++z_tap) {
    const auto [planes, place] = stretch(0, z_tap);
    for (int64_t plane = 0; plane < planes.size(); ++plane) {
      for (int64_t y_tap = 0; y_tap < count(1); ++y_tap) {
        copy_rows(origin + (planes.begin + plane) * z.element_stride,
                  copy + (place + plane) * map.position_bytes[0], stretch(1, y_tap));
      }
    }
  }
  return map;
}

}  // namespace kiln
