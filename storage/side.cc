#include "kiln/storage/side.h"

namespace kiln {
namespace {

class PanelExtractor final : public BlockSource {
 public:
  explicit PanelExtractor(const PackedView& packed) : packed_(packed) {}

  // Floats come as they are stored, and integers as they were before any shift.
  DType dtype() const override {
    if (IsFloat(packed_.format.dtype)) return packed_.format.dtype;
    if (!IsSubByte(packed_.source_dtype)) return packed_.source_dtype;
    return IsSigned(packed_.source_dtype) ? DType::kI8 : DType::kU8;
  }
  int64_t lines() const override { return packed_.lines; }
  absl::Status Read(Range lines, Range depth, const MutableView& block) const override {
    UnpackBlock(packed_, lines, depth, block);
    return absl::OkStatus();
  }

 private:
  PackedView packed_;
};

}  // namespace

PackedView Side::Packed() const {
  if (batch != nullptr) return batch[origin].view();
  PackedView view = *packed;
  view.data += origin;
  return view;
}

absl::Status Side::Fill(const PanelRequest& request) const {
  if (kind == InputKind::kPacked) return PanelExtractor(Packed()).Fill(request);
  if (kind == InputKind::kStrided) {
    request.PackFrom(*this);
    return absl::OkStatus();
  }
  PanelRequest shifted = request;
  shifted.lines = {origin + request.lines.begin, origin + request.lines.end};
  return source->Fill(shifted);
}

}  // namespace kiln
