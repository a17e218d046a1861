#include "kiln/ops/frontends/onnxruntime/layers/images/copying.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "kiln/ops/frontends/onnxruntime/errors.h"

namespace kiln::ort {
namespace {

// Enough to divide evenly among any number of threads.
constexpr int64_t kCopyBands = 1024;

// The outermost axis in memory that is long enough to divide, or else the first.
int AxisOfBands(const MutableView& image) {
  constexpr int64_t kLeastExtent = 4;
  int best = 0;
  for (int axis = 1; axis < image.rank(); ++axis) {
    if (image.extent(axis) < kLeastExtent) continue;
    if (image.extent(best) < kLeastExtent || image.stride(axis) > image.stride(best)) best = axis;
  }
  return best;
}

// An image whose channels are adjacent, and whose pixels are evenly spaced.
struct EvenPixels {
  static std::optional<EvenPixels> Of(const Layout& image) {
    if (image.rank < 3 || image.strides[1] != 1) return std::nullopt;
    EvenPixels pixels = {1, 0};
    for (int axis = image.rank - 1; axis >= 0; --axis) {
      if (axis == 1 || image.extents[axis] == 1) continue;
      const int64_t bytes = image.strides[axis] * BytesOf(image.dtype);
      if (pixels.count == 1) pixels.stride_bytes = bytes;
      if (bytes != pixels.count * pixels.stride_bytes) return std::nullopt;
      pixels.count *= image.extents[axis];
    }
    return pixels;
  }

  int64_t count;
  int64_t stride_bytes;
};

// A call of memcpy costs more than moving a few cache lines does.
void CopyRun(std::byte* to, const std::byte* from, int64_t bytes) {
  constexpr int64_t kLine = 64;
  if (bytes % kLine != 0 || bytes > 4 * kLine) {
    std::memcpy(to, from, bytes);
    return;
  }
  for (int64_t i = 0; i < bytes; i += kLine) std::memcpy(to + i, from + i, kLine);
}

// Joining or splitting channels moves a part of each pixel of one image. So the copies take turns,
// and that image is walked once. Returns false if they are of another kind.
bool CopyChannels(Call& call, absl::Span<const ImageCopy> copies, int64_t work) {
  constexpr int64_t kPixelsInTurn = 16;
  struct Run {
    const std::byte* from;
    std::byte* to;
    int64_t from_stride;
    int64_t to_stride;
    int64_t bytes;
  };
  absl::InlinedVector<Run, 4> runs;
  int64_t pixels = 0;
  for (const auto& [from, to] : copies) {
    const std::optional<EvenPixels> source = EvenPixels::Of(from.layout());
    const std::optional<EvenPixels> target = EvenPixels::Of(to.layout());
    if (!source || !target || to.layout().HasZeroExtent()) return false;
    if (!runs.empty() && target->count != pixels) return false;
    pixels = target->count;
    runs.push_back({from.data(), to.data(), source->stride_bytes, target->stride_bytes,
                    to.extent(1) * BytesOf(to.dtype())});
  }
  call.ForRanges(pixels, work, [&](Range range) {
    for (int64_t first = range.begin; first < range.end; first += kPixelsInTurn) {
      const int64_t end = std::min(range.end, first + kPixelsInTurn);
      for (const Run run : runs) {
        for (int64_t i = first; i < end; ++i)
          CopyRun(run.to + i * run.to_stride, run.from + i * run.from_stride, run.bytes);
      }
    }
  });
  return true;
}

}  // namespace

void CopyImages(Call& call, absl::Span<const ImageCopy> copies) {
  int64_t bytes = 0;
  for (const auto& [from, to] : copies)
    bytes += ElementsIn(to.layout().shape()) * BytesOf(to.dtype());
  const int64_t work = 2 * bytes * kWorkPerByte;
  if (copies.size() > 1 && CopyChannels(call, copies, work)) return;
  call.ForRanges(kCopyBands, work, [&](Range bands) {
    for (const auto& [from, to] : copies) {
      if (bands.size() == kCopyBands || to.layout().HasZeroExtent()) {
        Check(Relayout(from, to));
        continue;
      }
      const int axis = AxisOfBands(to);
      const int64_t extent = to.extent(axis);
      const Range part = {extent * bands.begin / kCopyBands, extent * bands.end / kCopyBands};
      Check(Relayout(Check(from.Sliced(axis, part)), Check(to.Sliced(axis, part))));
    }
  });
}

}  // namespace kiln::ort
