#ifndef KILN_STORAGE_PACKED_PANEL_EXTRACTOR_H_
#define KILN_STORAGE_PACKED_PANEL_EXTRACTOR_H_

#include <cstdint>

#include "absl/status/status.h"
#include "kiln/storage/input/panel_source.h"
#include "kiln/storage/packed/packed_matrix.h"

namespace kiln {

// The type that a product takes packed values to have: floats as they are stored, and integers as
// they were before any shift, widened to a byte.
DType ExtractedType(const PackedView& packed);

// Reads packed values back out, so that they can be packed in another format. It borrows `packed`.
class PanelExtractor final : public BlockSource {
 public:
  explicit PanelExtractor(const PackedView& packed) : packed_(packed) {}

  DType dtype() const override { return ExtractedType(packed_); }
  int64_t lines() const override { return packed_.lines; }
  // Takes a block of any type and strides, and never fails.
  absl::Status Read(Range lines, Range depth, const MutableView& block) const override;
  bool prefers_depth_major() const override;

 private:
  const PackedView& packed_;
};

}  // namespace kiln

#endif  // KILN_STORAGE_PACKED_PANEL_EXTRACTOR_H_
