#ifndef KILN_STORAGE_IMAGE_IMAGE_PATCHES_H_
#define KILN_STORAGE_IMAGE_IMAGE_PATCHES_H_

#include <array>
#include <cstddef>
#include <cstdint>

#include "kiln/storage/input/gemm_operand.h"
#include "kiln/storage/input/panel_source.h"
#include "kiln/storage/input/row_locator.h"

namespace kiln {

// How a filter slides along one spatial axis.
struct Window {
  int64_t input = 1;  // Extents.
  int64_t output = 1;
  int64_t taps = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad_before = 0;
  int64_t element_stride = 0;  // Of the image.

  // The taps that fall inside the image at this output position.
  Range TapsAt(int64_t position) const;
  // The output positions at which this tap falls inside the image.
  Range PositionsFor(int64_t tap) const;
};

// The im2col matrix of a batch of images, never built. Its lines run over (group, image, output
// position) and its depth over (tap, channel of the group), the last fastest in both.
class ImagePatches final : public BlockSource, private RowLocator {
 public:
  struct Geometry {
    DType dtype = DType::kF32;
    const std::byte* data = nullptr;
    std::array<Window, 3> windows;  // With fewer spatial axes, the first are trivial.
    int64_t images = 1;
    int64_t image_stride = 0;
    int64_t groups = 1;
    int64_t channels = 1;  // In a group.
    int64_t channel_stride = 0;
    uint8_t padding =
        0;  // Every byte of a padding tap. Kernels skip those taps only if it is zero.
    // If not zero, the channels are cut into panels of this many. Only the locator follows that.
    struct {
      int64_t channels = 0;
      int64_t bytes = 0;  // To the next panel.
    } panels;
  };

  explicit ImagePatches(const Geometry& geometry);

  DType dtype() const override { return g_.dtype; }
  int64_t lines() const override { return g_.groups * g_.images * positions_; }
  int64_t depth() const {
    return g_.windows[0].taps * g_.windows[1].taps * g_.windows[2].taps * g_.channels;
  }
  absl::Status Read(Range lines, Range depth, const MutableView& block) const override;
  bool prefers_depth_major() const override { return depth_major_; }
  const RowLocator* locator() const override { return this; }
  // The least and the greatest offset in bytes of these lines' first taps, which may be padding.
  Range StartsOf(Range lines) const;

 private:
  // Consecutive lines in one row of the output.
  struct Run {
    int64_t line;
    int64_t count;
    std::array<int64_t, 3> position;  // Of the first.
    int64_t offset;                   // In bytes, of the first's first tap, which may be padding.
  };

  const std::byte* base() const override { return OrNowhere(g_.data); }
  int64_t step_bytes() const override { return step_bytes_; }
  bool serves_bytes() const override;
  int64_t SortLines(Range lines, int64_t row_origin, GatheredRow* table,
                    Group* groups) const override;
  void ForEachStretch(int64_t pattern, Range depth,
                      absl::FunctionRef<void(Range, int64_t)> visit) const override;

  // The output positions around this one at which the same taps are padding, or some of them.
  Range PositionsLike(int axis, int64_t position) const;
  template <typename Visit>
  void ForEachRun(Range lines, Visit visit) const;
  template <typename Visit>
  void ForEachEvenRun(Range lines, Visit visit) const;
  template <typename Visit>
  void ForEachStretchAt(const std::array<int64_t, 3>& position, Range depth, Visit visit) const;
  void ReadRows(Range lines, Range depth, const MutableView& block) const;
  void ReadColumns(Range lines, Range depth, const MutableView& block) const;

  Geometry g_;
  int64_t bytes_;  // Of an element.
  int64_t positions_;
  int64_t line_bytes_;                // To the next output position in a row.
  std::array<int64_t, 3> tap_bytes_;  // To the next tap along each axis.
  std::array<Range, 3> interior_;     // The positions at which no tap is padding.
  int64_t step_bytes_;
  bool row_is_one_stretch_;  // Whether the depth runs on evenly from one tap of a row to the next.
  bool depth_major_;
};

}  // namespace kiln

#endif  // KILN_STORAGE_IMAGE_IMAGE_PATCHES_H_
