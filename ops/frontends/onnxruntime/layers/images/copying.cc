#include "kiln/ops/frontends/onnxruntime/layers/images/copying.h"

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

}  // namespace

void CopyImages(Call& call, absl::Span<const ImageCopy> copies) {
  int64_t bytes = 0;
  for (const auto& [from, to] : copies)
    bytes += ElementsIn(to.layout().shape()) * BytesOf(to.dtype());
  call.ForRanges(kCopyBands, 2 * bytes * kWorkPerByte, [&](Range bands) {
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
