#ifndef KILN_STORAGE_INPUT_OFFSET_GATHER_H_
#define KILN_STORAGE_INPUT_OFFSET_GATHER_H_

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kiln/core/base/api.h"
#include "kiln/core/tensor/layout.h"
#include "kiln/storage/input/input.h"

namespace kiln {

// The most general virtual input: v(x, k) is the element line_offsets[x] + depth_offsets[k] bytes
// from the tensor's first. The tables describe one layout, and binding checks the tensor against
// it. It owns its tables and never changes them, so threads may share it.
class KILN_API OffsetGather final : public SourceSpec {
 public:
  // One spatial axis of an image, and how a filter slides along it.
  struct SpatialAxis {
    int axis;
    int64_t taps;
    int64_t stride = 1;
    int64_t dilation = 1;
  };

  // Fails if an offset is not that of an element within the layout's span.
  static absl::StatusOr<OffsetGather> Create(const Layout& layout,
                                             std::vector<int64_t> line_offsets,
                                             std::vector<int64_t> depth_offsets);
  // The im2col matrix of one unpadded image. Lines run over output positions, and depth over
  // (channel, tap), the last fastest. For a group of channels, pass that slice of the image. Fails
  // unless the axes are distinct and each filter fits its axis.
  static absl::StatusOr<OffsetGather> Im2Col(const Layout& image, int channel_axis,
                                             absl::Span<const SpatialAxis> spatial);

  absl::Span<const int64_t> line_offsets() const { return line_offsets_; }
  absl::Span<const int64_t> depth_offsets() const { return depth_offsets_; }
  // The source borrows this object and the tensor's data.
  absl::StatusOr<std::unique_ptr<PanelSource>> Bind(const TensorView& tensor,
                                                    int64_t depth) const override;

 private:
  OffsetGather() = default;

  Layout layout_;
  std::vector<int64_t> line_offsets_;
  std::vector<int64_t> depth_offsets_;
};

}  // namespace kiln

#endif  // KILN_STORAGE_INPUT_OFFSET_GATHER_H_
