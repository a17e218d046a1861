#include "kiln/storage/side.h"

#include "kiln/storage/block_expansion.h"

namespace kiln {
namespace {

class PanelExtractor final : public BlockSource {
 public:
  explicit PanelExtractor(const PackedView& packed) : packed_(packed) {}

  DType dtype() const override { return ExtractedType(packed_); }
  int64_t lines() const override { return packed_.lines; }
  absl::Status Read(Range lines, Range depth, const MutableView& block) const override {
    UnpackBlock(packed_, lines, depth, block);
    return absl::OkStatus();
  }

 private:
  PackedView packed_;
};

}  // namespace

DType ExtractedType(const PackedView& packed) {
  if (IsFloat(packed.format.dtype)) return packed.format.dtype;
  return IsSubByte(packed.source_dtype) ? DType::kI8 : packed.source_dtype;
}

PackedView Side::Packed() const {
  if (batch != nullptr) return batch[origin].view();
  PackedView view = *packed;
  view.data += origin;
  return view;
}

absl::Status Side::Fill(const PanelRequest& request) const {
  if (kind == InputKind::kPacked) {
    const PackedView view = Packed();
    if (view.blocks.empty() || request.format != view.format ||
        request.lines.begin % kPanelWidth != 0 || request.depth.begin % kMaxSpanDepth != 0)
      return PanelExtractor(view).Fill(request);
    const int64_t first = request.lines.begin / kPanelWidth;
    ExpandBlocks(view, {first, first + request.panels()}, request.depth, request.target);
    return absl::OkStatus();
  }
  if (kind == InputKind::kStrided) {
    request.PackFrom(*this);
    return absl::OkStatus();
  }
  PanelRequest shifted = request;
  shifted.lines = {origin + request.lines.begin, origin + request.lines.end};
  return source->Fill(shifted);
}

}  // namespace kiln
