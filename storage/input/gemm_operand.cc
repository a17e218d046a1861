#include "kiln/storage/input/gemm_operand.h"

#include "kiln/core/kernel/kernel_family.h"
#include "kiln/storage/packed/panel_extractor.h"
#include "kiln/storage/quant/expansion.h"

namespace kiln {

GemmOperand GemmOperandOf(const Input& input, bool is_weights) {
  const Layout& layout = input.layout();
  const bool transposed = is_weights && input.kind() == InputKind::kStrided;
  const int line_axis = layout.rank - (transposed ? 1 : 2);
  const int depth_axis = layout.rank - (transposed ? 2 : 1);
  return {{layout.dtype, input.data(), 0, layout.extents[line_axis], layout.extents[depth_axis],
           layout.strides[line_axis], layout.strides[depth_axis]},
          input.kind(),
          &input.packed_,
          input.batch_,
          input.source_.get(),
          nullptr,
          input.family_};
}

PackedView GemmOperand::Packed() const {
  if (batch != nullptr) return batch[origin].view();
  PackedView view = *packed;
  view.data = data + origin;
  return view;
}

absl::Status GemmOperand::Fill(const PanelRequest& request) const {
  if (kind == InputKind::kPacked) {
    const PackedView view = Packed();
    const bool expands =
        view.quant.empty()
            ? HoldsInt8Weights(view) && request.format == FormatOfFloatWeights(DType::kF32)
            : request.format == view.format;
    if (!expands || request.lines.begin % kPanelWidth != 0 ||
        request.depth.begin % kMaxBlockDepth != 0)
      return PanelExtractor(view).Fill(request);
    const int64_t first = request.lines.begin / kPanelWidth;
    (view.quant.empty() ? ExpandBytes : ExpandBlocks)(view, {first, first + request.panels()},
                                                      request.depth, request.target);
    return absl::OkStatus();
  }
  if (kind == InputKind::kStrided) {
    const StridedLines part = Segment(request.lines, request.depth);
    request.packer.PackBlock(part, request.format, request.target);
    Packer::ZeroPadding(request.format, part.lines, part.depth, request.panels(), request.target);
    return absl::OkStatus();
  }
  PanelRequest shifted = request;
  shifted.lines = {origin + request.lines.begin, origin + request.lines.end};
  return source->Fill(shifted);
}

}  // namespace kiln
